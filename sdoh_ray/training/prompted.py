"""An LLM's config and prompt from its settings, and the LLM labellers that need no training."""

import shutil
from pathlib import Path

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

from sdoh_ray.errors import UserError, first_line
from sdoh_ray.labels import SDOH, LabelSet
from sdoh_ray.models.folder import TOKENIZER, write_card
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.models.llm import ADAPTER, LlmConfig
from sdoh_ray.storage import locate
from sdoh_ray.training.settings import LlmSettings

PROMPTS = Path(__file__).parent.parent / "prompts"
_TEXT, _LABELS = "\ue000", "\ue001"  # stand-ins, to find the sentence's and the answer's places


def llm_config(settings: LlmSettings, labels: LabelSet, base: Pretrained) -> tuple[LlmConfig, Tokenizer]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base.fetch(weights=False))
    prompt = _render(settings, labels)
    if settings.chat:
        if not tokenizer.chat_template:
            raise UserError(f"{base.name} has no chat format. Add --set chat=false.")
        # The prompt's last line opens the answer, so it goes into the model's own turn.
        question, _, opening = prompt.rpartition("\n") if _TEXT not in prompt.rpartition("\n")[2] else (prompt, "", "")
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) + opening
    elif tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        prompt = tokenizer.bos_token + prompt
    before, after = prompt.split(_TEXT)
    config = LlmConfig(
        labels=labels,
        thresholds=[0.5] * len(labels.categories),
        base=base,
        before=before,
        after=after,
        end_token=tokenizer.eos_token_id,
        **settings.model_dump(include={"method", "layers", "constrained", "window"}),
    )
    return config, tokenizer.backend_tokenizer


def write_untrained(folder: Path, settings: LlmSettings) -> None:
    """A few-shot model, or one around someone else's adapter. Both answer with categories by default."""
    if settings.labels and not settings.template:
        raise UserError("The built-in prompt defines the SDoH categories only. Add --set template=FILE.")
    config, tokenizer = llm_config(settings, settings.labels or SDOH.seen_in(()), Pretrained.pin(settings.base))
    if settings.adapter:
        source = Pretrained.pin(settings.adapter).fetch()
        (folder / ADAPTER).mkdir()
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            if not (source / name).exists():
                raise UserError(f"{settings.adapter} has no {name}. Give a PEFT adapter saved as safetensors.")
            shutil.copyfile(source / name, folder / ADAPTER / name)
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    config.write(folder)
    used = f"`{settings.base}`" + (f" with the adapter `{settings.adapter}`" if settings.adapter else "")
    write_card(folder, "Prompted LLM", {"About": settings.about, "Model": f"{used}. sdoh-ray did not train it."})


def _render(settings: LlmSettings, labels: LabelSet) -> str:
    default = PROMPTS / f"{'few-shot' if settings.method == 'adapter' else settings.method}.jinja"
    name = settings.template or default
    try:
        template = SandboxedEnvironment(undefined=StrictUndefined).from_string(locate(name).read_text("utf-8"))
        prompt = template.render(text=_TEXT, labels=_LABELS, tags=list(labels.tags)).partition(_LABELS)[0]
    except (OSError, ValueError, TemplateError) as error:
        raise UserError(f"Cannot use the template {name} ({first_line(error)}). docs/llm.md shows one.") from None
    if prompt.count(_TEXT) != 1:
        raise UserError(f"The template {name} must hold {{{{ text }}}} exactly once.")
    return prompt.rstrip(" ")
