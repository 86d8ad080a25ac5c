"""What sentence-transformers does around an encoder, by the files that it keeps beside the checkpoint."""

from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import read_json, read_json_list
from catlass_ep._model.encoder_folder import MODULES, has_generating_class
from catlass_ep._model.encoder_texts import TextSettings
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.sentence_modules import (
    Dense,
    Pooling,
    VectorStep,
    activation_of,
    read_pooling,
    read_scored_tokens,
    read_vector_steps,
)
from catlass_ep.export._families.fields import ConfigFields

_MEAN = Pooling(("mean",))
_MODEL_SETTINGS = "config_sentence_transformers.json"
# The first of these files that has any content counts.
_TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
SETTINGS_FILES = (_MODEL_SETTINGS, *_TRANSFORMER_SETTINGS)
_LOADING_ARGUMENTS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
)
_NOT_IMPLEMENTED = (
    *("processing_kwargs", "tokenizer_name_or_path"),
    *("query_length", "document_length", "query_expansion"),
)
# For each of the Transformer module's tasks: the model's output that it takes, and its name for that.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}


@dataclass(frozen=True)
class SentenceModel:
    """A checkpoint, or another tool's ONNX folder."""

    name: str
    config: dict[str, Any]
    location: Location | None
    width: int  # of a token's vector
    has_head: bool  # whether the model itself gives a score


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are what that library does with a model that has none of its files."""

    has_modules: bool = False  # whether its files were found and apply
    pooling: Pooling = _MEAN
    steps: tuple[VectorStep, ...] = ()  # after the pooling
    dimensions: int = 0  # so many of an embedding's first numbers are kept, or all with 0
    scored_tokens: tuple[int, ...] = ()  # a language model scores by their logits: yes, and perhaps no
    score_activation: str = "sigmoid"  # after those logits, or after the checkpoint's own head
    longest: int = 0  # in tokens, or 0
    prompts: tuple[tuple[str, str], ...] = ()  # each with its name
    default_prompt: str = ""
    lower_case: bool = False
    uses_template: bool = False  # the tokenizer's chat template goes around the texts, if there is one

    @property
    def ends_in_scores(self) -> bool:
        return any(isinstance(step, Dense) and step.gives_scores for step in self.steps)

    @property
    def skips_prompt(self) -> bool:
        """Whether the pooling must be told which tokens are the prompt's."""
        return not self.pooling.includes_prompt and not self.uses_template

    @property
    def only_token(self) -> str:
        """``cls`` or ``lasttoken`` if the pooling reads only that token, and otherwise an empty string."""
        modes = self.pooling.modes
        return modes[0] if modes in (("cls",), ("lasttoken",)) and not self.skips_prompt else ""

    def texts(self, longest: float) -> TextSettings:
        return TextSettings(
            longest=int(longest),
            lower_case=self.lower_case,
            prompts=dict(self.prompts),
            prefix=self.default_prompt,
        )


def sentence_settings(model: SentenceModel) -> SentenceSettings:
    location = model.location
    if location is None or not (listing := location.find(MODULES)):
        if location:
            location.check_absent(MODULES)
        return _without_modules(model)
    saved = _first_with_content(location, [_MODEL_SETTINGS])
    kind = saved.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
    if model.has_head and kind != "CrossEncoder":
        # CrossEncoder, the class that can use this checkpoint's head, passes over the other class's modules.
        return _without_modules(model)
    modules = [_class_and_folder(ConfigFields(str(listing), entry)) for entry in read_json_list(listing)]
    task = _task_of(str(listing), modules, model)
    settings = _with_prompts(_transformer_settings(location, task), saved, kind)
    if task == "text-generation":
        vocabulary = ConfigFields(f"the config of {model.name}", model.config).count("vocab_size")
        settings = replace(settings, scored_tokens=read_scored_tokens(location, modules[1][1], vocabulary))
    if task != "feature-extraction":
        return replace(settings, score_activation=_score_activation(model, saved))
    pooling = read_pooling(location, modules[1][1])
    steps = read_vector_steps(location, modules[2:], len(pooling.modes) * model.width)
    settings = replace(settings, pooling=pooling, steps=tuple(steps))
    if kind == "CrossEncoder":
        return replace(settings, steps=_scoring_steps(model, saved, steps))
    if settings.ends_in_scores:
        raise InputError(f"{listing} has a Dense module that gives scores, but the model is no CrossEncoder")
    return replace(settings, dimensions=saved.count_or_zero("truncate_dim"))


def _without_modules(model: SentenceModel) -> SentenceSettings:
    if not model.has_head:
        return SentenceSettings()
    activation = _score_activation(model, ConfigFields("", {}))
    return SentenceSettings(score_activation=activation, uses_template=True)


def _first_with_content(location: Location, files: list[str]) -> ConfigFields:
    for file in files:
        if (path := location.find(file)) is None:
            location.check_absent(file)
        elif content := read_json(path):
            return ConfigFields(str(path), content)
    return ConfigFields(location.name, {})


def _class_and_folder(module: ConfigFields) -> tuple[str, str]:
    class_path = module.get("type", str)
    if not class_path.startswith("sentence_transformers."):
        raise InputError(f"{module.where} names the class {class_path}, but a model's own code is never run")
    return class_path.rpartition(".")[2], module.get("path", str)


def _task_of(where: str, modules: list[tuple[str, str]], model: SentenceModel) -> str:
    """The task that the Transformer module must have, for these modules to follow it."""
    kinds = [kind for kind, _ in modules]
    if model.has_head:
        task = "sequence-classification"
        if kinds != ["Transformer"]:
            raise InputError(f"{where} has the modules {kinds}, but none can follow a head that gives scores")
    elif kinds == ["Transformer", "LogitScore"] and has_generating_class(model.config):
        task = "text-generation"
    elif kinds[:2] == ["Transformer", "Pooling"]:
        task = "feature-extraction"
    else:
        raise InputError(f"{where} has the modules {kinds}, but must start with Transformer and Pooling")
    if (folder := modules[0][1]) not in ("", "."):
        raise InputError(
            f"{where} has the Transformer in the folder {folder!r}, but it must be the model's own files; "
            "load and save the model with a newer sentence-transformers"
        )
    return task


def _transformer_settings(location: Location, task: str) -> SentenceSettings:
    fields = _first_with_content(location, _TRANSFORMER_SETTINGS)
    model_output, module_output = _TASKS[task]
    modalities = {"text": {"method": "forward", "method_output_name": model_output}}
    uses_template = "message" in fields.get("modality_config", dict, {})
    if uses_template:
        modalities["message"] = modalities["text"] | {"format": "flat"}
    required = {
        "transformer_task": task,
        "modality_config": modalities,
        "module_output_name": module_output,
        **dict.fromkeys(_NOT_IMPLEMENTED),
    }
    known = {"max_seq_length", "do_lower_case", "unpad_inputs", "backend", *_LOADING_ARGUMENTS, *required}
    fields.refuse_others(known)
    fields.require(required)
    for key in _LOADING_ARGUMENTS:
        arguments = ConfigFields(f"{key} in {fields.where}", fields.get(key, dict, {}))
        # The library drops this one argument as it loads the file.
        arguments.refuse_others({"trust_remote_code"})
    return SentenceSettings(
        has_modules=True,
        longest=fields.count_or_zero("max_seq_length"),
        lower_case=fields.flag("do_lower_case"),
        uses_template=uses_template,
    )


def _with_prompts(settings: SentenceSettings, saved: ConfigFields, kind: str) -> SentenceSettings:
    # An embedding model always has these two, if only as empty texts.
    prompts = dict.fromkeys(["query", "document"] if kind == "SentenceTransformer" else [], "")
    prompts |= {name: saved.section("prompts").get(name, str, "") for name in saved.get("prompts", dict, {})}
    default = ""
    if name := saved.get("default_prompt_name", str, ""):
        default = prompts[check_choice(f"default_prompt_name in {saved.where}", name, prompts)]
    return replace(settings, prompts=tuple(prompts.items()), default_prompt=default)


def _score_activation(model: SentenceModel, saved: ConfigFields) -> str:
    """Three versions of the library name it in three places."""
    config = ConfigFields(f"the config of {model.name}", model.config)
    class_path = (
        saved.get("activation_fn", str, "")
        or config.section("sentence_transformers").get("activation_fn", str, "")
        or config.get("sbert_ce_default_activation_function", str, "torch.nn.Sigmoid")
    )
    return activation_of(f"the activation of the scores of {model.name}", class_path)


def _scoring_steps(
    model: SentenceModel, saved: ConfigFields, steps: list[VectorStep]
) -> tuple[VectorStep, ...]:
    """For a reranker whose head is made of modules. The last one takes on the score's activation."""
    scoring = [step for step in steps if isinstance(step, Dense) and step.gives_scores]
    if len(scoring) != 1 or (last := scoring[0]) is not steps[-1] or len(last.weight) != 1:
        raise InputError(f"the modules of {model.name} must end in a Dense layer that gives one score")
    if (activation := _score_activation(model, saved)) == "none":
        return tuple(steps)
    if last.activation != "none" or last.has_residual:
        raise InputError(
            f"the last Dense layer of {model.name} has an activation or a residual, which is not "
            f"implemented together with the score's {activation}"
        )
    return (*steps[:-1], replace(last, activation=activation))
