# As env.yaml, for LLM fine-tunes. Every node needs the `deepspeed` extra, and HF_TOKEN for a gated model.
working_dir: jobs
py_modules: [sdoh_ray]
env_vars:
  HF_HUB_DOWNLOAD_TIMEOUT: "120"
  NCCL_DEBUG: WARN
  PYTORCH_ALLOC_CONF: expandable_segments:True # batches differ in length, which fragments a GPU's memory
