# From the top of the clone:
#   docker build -f cluster/Dockerfile -t sdoh-ray:cpu .
#   docker build -f cluster/Dockerfile -t sdoh-ray:gpu --build-arg DEVICE=gpu --build-arg EXTRAS=vllm .
ARG DEVICE=cpu
FROM rayproject/ray:2.61.0-py311-${DEVICE}
ARG EXTRAS

# With statistics off, `ray start` still sends one report, and a head with no launcher file asks cloud metadata addresses.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    ORT_DISABLE_TELEMETRY=1 \
    VLLM_NO_USAGE_STATS=1
RUN echo '{}' > ~/ray_bootstrap_config.yaml

WORKDIR /home/ray/sdoh-ray
COPY --chown=ray pyproject.toml constraints.txt README.md ./
COPY --chown=ray sdoh_ray sdoh_ray
COPY --chown=ray jobs jobs
# vLLM has pins of its own, so only the main libraries are held at their tested versions.
RUN grep -E '^(deepspeed|ray|torch|transformers)==' constraints.txt > pins.txt \
    && pip install --no-cache-dir --constraint pins.txt ".[deepspeed,spacy${EXTRAS:+,$EXTRAS}]" \
    && python -m spacy download en_core_web_sm

# Fetch and export starter's encoder, so that a new node needs no hub.
WORKDIR /home/ray
RUN sdoh classify "She has no car."
