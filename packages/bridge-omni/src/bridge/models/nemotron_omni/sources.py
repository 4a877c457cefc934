"""The models that an `omni` run starts from: one Nemotron Omni, or a decoder and towers from several places."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from bridge.errors import ConfigError, ModelError, some_of
from bridge.models.language.config_files import NEMOTRON_OMNI
from bridge.models.language.families import require
from bridge.models.language.source import ModelSource
from bridge.models.nemotron_omni.config import OmniModelConfig
from bridge.models.nemotron_omni.names import PREFIXES, UNUSED, nemotron_names
from bridge.models.nemotron_omni.recognising import COMPOSITION_FILE, FORMAT
from bridge.models.nemotron_omni.towers import KINDS, RADIO, Sense, Tower
from bridge.models.vlm.options import options_for, shared_options
from bridge.models.vlm.processors import option_names, require_known_options
from bridge.models.vlm.recognising import TOWER_KEYS
from bridge.nn.weights import Renamed, StoredWeights, under
from bridge.settings import user_path
from bridge.training.config import ModelConfig
from bridge.training.versioned import read_versioned

SENSES: tuple[Sense, ...] = ("vision", "audio")
PROJECTORS_FILE = "projectors.safetensors"
FEATURE_TOKENS: dict[Sense, str] = {"vision": "<|image_feature|>", "audio": "<|audio_feature|>"}
_SET_BY_THE_MODEL = {"patch_size", "downsample_ratio", "temporal_patch_size"}
COMPOSING_KEYS = ("vision", "audio", "vision_merge", "audio_merge", "projector_width")


def folder_of(part: str) -> str:
    """Where a composed export keeps `language`, `vision` or `audio`."""
    return f"{part}_model"


class OmniSource(ABC):
    decoder: ModelSource
    towers: dict[Sense, Tower]

    @abstractmethod
    def fingerprints(self) -> dict[str, Any]:
        """By config key, for all but the decoder."""


class WholeNemotron(ModelSource):
    auto_class = "AutoModelForImageTextToText"

    @cached_property
    def _model_options(self) -> dict[str, Any]:
        """transformers' class is used, whatever code the checkpoint brings."""
        return self._options | {"trust_remote_code": False}

    def is_left_out(self, name: str) -> bool:
        return bool(UNUSED.search(name)) or (name.startswith(PREFIXES["language"]) and super().is_left_out(name))


class _NemotronDecoder(ModelSource):
    def __init__(self, whole: WholeNemotron) -> None:
        super().__init__(whole.settings)
        self._whole = whole
        self._model_options = whole._model_options

    @cached_property
    def config(self) -> Any:
        config = copy.deepcopy(self._whole.config.text_config)
        config.name_or_path, config.num_nextn_predict_layers = self.name, 0  # transformers does not run them either
        return config

    @cached_property
    def weights(self) -> StoredWeights:
        return under(self._whole.weights, PREFIXES["language"])

    def is_left_out(self, name: str) -> bool:
        return name.startswith("mtp.") or super().is_left_out(name)


class NemotronSource(OmniSource):
    def __init__(self, settings: OmniModelConfig) -> None:
        self.settings, self.whole = settings, WholeNemotron(settings)
        self.decoder, config = _NemotronDecoder(self.whole), self.whole.config
        if given := [key for key in COMPOSING_KEYS if getattr(settings, key)]:
            raise ConfigError(f"model.{given[0]} is for composing a model, and {self.whole.name} is a whole one.")
        if settings.init == "random" or settings.backend == "transformers":
            raise ConfigError("Nemotron Omni takes neither model.init=random nor model.backend=transformers.")
        require(config.vision_config, "use_swiglu_ffn", False)

        def tower(part: Any, sense: Sense, processor: Any, token: int, merge: int, width: int, **more: Any) -> Tower:
            def opener(prefix: str) -> Any:
                return lambda: under(self.weights, prefix)

            openers = opener(PREFIXES[sense]), opener(PREFIXES[f"{sense}_projector"])  # type: ignore[index]
            return Tower(part, processor, token, merge, width, config.text_config.hidden_size, *openers, **more)

        processor, merge = self.processor, round(1 / config.downsample_ratio)
        pictures = processor.image_processor, self._token("image"), merge, config.projector_hidden_size
        self.towers = {"vision": tower(config.vision_config, "vision", *pictures)}
        if (sound := config.audio_config) is not None:
            clips = processor.feature_extractor, self._token("audio"), 1, sound.projection_hidden_size
            self.towers["audio"] = tower(sound, "audio", *clips, projector_bias=sound.projection_bias)

    def _token(self, kind: str) -> int:
        text, token = getattr(self.processor, f"{kind}_token"), getattr(self.whole.config, f"{kind}_token_id")
        if token is None or self.decoder.tokenizer.get_added_vocab().get(text) != token:
            raise ModelError(f"{self.whole.name} has {kind}_token_id={token}, which is not its tokenizer's {text}.")
        return int(token)

    def _stored(self, name: str) -> dict[str, Any]:
        return self.whole.files.json(name) if self.whole.file(name) else {}

    @cached_property
    def processor(self) -> Any:
        """Made part by part, since a checkpoint may describe only some, or name classes from its own code."""
        from transformers.models import nemotron_h_omni as omni

        config, nested = self.whole.config, self._stored("processor_config.json")
        classes = omni.NemotronH_Omni_Reasoning_V3ImageProcessor, omni.NemotronH_Omni_Reasoning_V3VideoProcessor
        options, older = self.settings.processor_options, self._stored("preprocessor_config.json")
        require_known_options(
            shared_options(options),
            (option_names(classes[0]) | option_names(classes[1]) | {"max_frames"}) - _SET_BY_THE_MODEL,
        )

        def build(kind: Any, settings: dict[str, Any], **fixed: Any) -> Any:
            part = "image_processor" if kind is classes[0] else "video_processor"
            settings = settings | options_for(part, options)
            require_known_options(options.get(part, {}), option_names(kind) - _SET_BY_THE_MODEL)
            known = option_names(kind) | {"norm_mean", "norm_std"}
            chosen = {key: value for key, value in settings.items() if key in known and value is not None}
            geometry = {"patch_size": config.vision_config.patch_size, "downsample_ratio": config.downsample_ratio}
            return kind(**chosen | geometry | fixed)

        images = build(classes[0], nested.get("image_processor", older))
        frames = nested.get("video_processor") or self._stored("video_preprocessor_config.json") or older
        colours = {"norm_mean": list(images.image_mean), "norm_std": list(images.image_std)}
        videos = build(classes[1], colours | frames, temporal_patch_size=config.video_temporal_patch_size)
        mels = {"feature_size": getattr(config.audio_config, "num_mel_bins", 128)}
        sound = transformers.ParakeetFeatureExtractor.from_dict(nested.get("feature_extractor", {}) | mels)
        tokenizer = self.decoder.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or self._stored("chat_template.json").get("chat_template")
        return omni.NemotronH_Omni_Reasoning_V3Processor(
            images,
            videos,
            tokenizer,
            sound,
            tokenizer.chat_template,
            video_temporal_patch_dim=videos.temporal_patch_size,
        )

    @cached_property
    def weights(self) -> StoredWeights:
        weights, prefixes = Renamed(self.whole.weights, nemotron_names), [PREFIXES["language"]]
        prefixes += [PREFIXES[part] for tower in self.towers.values() for part in tower.parts]
        if strays := [name for name in weights.shapes if not (name.startswith(tuple(prefixes)) or UNUSED.search(name))]:
            raise ModelError(f"{self.whole.name} has weights that its config does not explain: {some_of(strays)}.")
        return weights

    def fingerprints(self) -> dict[str, Any]:
        return {}  # the decoder's covers the whole checkpoint


class _TowerSource(ModelSource):
    def __init__(self, sense: Sense, place: str, trust_remote_code: bool) -> None:
        self.key, self.sense = f"model.{sense}", sense
        super().__init__(ModelConfig(source=place, trust_remote_code=trust_remote_code))

    @cached_property
    def tower_config(self) -> Any:
        config = getattr(self.config, "vision_config" if self.sense == "vision" else "encoder_config", self.config)
        if config.model_type not in KINDS or config.model_type == RADIO or KINDS[config.model_type].sense != self.sense:
            wanted = "SigLIP or CLIP" if self.sense == "vision" else "Whisper or Parakeet"
            raise ModelError(f"{self.key} takes a {wanted} model, and {self.name} is a {self.config.model_type}.")
        return config

    def processor(self, options: dict[str, Any]) -> Any:
        kind: Any = transformers.AutoImageProcessor if self.sense == "vision" else transformers.AutoFeatureExtractor
        with self._loading("preprocessor"):
            return kind.from_pretrained(self.name, **self._options, **options)

    def tower_weights(self) -> StoredWeights:
        anchor = KINDS[self.tower_config.model_type].anchor
        if not (found := [name for name in self.weights.shapes if f".{name}".endswith(f".{anchor}")]):
            raise ModelError(f"{self.name} lacks weights that its config calls for: {anchor}.")
        return under(self.weights, min(found, key=len).removesuffix(anchor))


class ComposedSource(OmniSource):
    """`model.source` is a decoder, or an earlier export, which may gain the tower that it lacks."""

    def __init__(self, settings: OmniModelConfig) -> None:
        self.settings, self._folder = settings, user_path(str(settings.source))
        is_export = (self._folder / COMPOSITION_FILE).is_file()
        self._saved = read_versioned(self._folder / COMPOSITION_FILE, FORMAT, ModelError) if is_export else {}
        changes = {"source": str(self._folder / folder_of("language"))} if is_export else {}
        self.decoder, self._sources = ModelSource(settings.model_copy(update=changes)), dict[Sense, _TowerSource]()
        if any(getattr(self.decoder.config, key, None) for key in TOWER_KEYS):
            raise ModelError(f"{self.decoder.name} has towers of its own. Use the vlm recipe.")
        self.decoder.tokenizer.add_tokens(list(FEATURE_TOKENS.values()), special_tokens=True)
        self.towers = {sense: tower for sense in SENSES if (tower := self._tower(sense))}
        if not self.towers:
            raise ConfigError(
                f"{self.decoder.name} takes text alone. "
                "Add model.vision=SIGLIP_OR_CLIP or model.audio=WHISPER_OR_PARAKEET."
            )
        if settings.projector_width and all(tower.open_projector for tower in self.towers.values()):
            raise ConfigError(f"model.projector_width is for new projectors, and {self._folder} brings its own.")
        vision = self.towers.get("vision")
        require_known_options(settings.processor_options, option_names(vision and vision.processor))

    def _tower(self, sense: Sense) -> Tower | None:
        place, merge = getattr(self.settings, sense), getattr(self.settings, f"{sense}_merge")
        saved, width, hidden_size = (
            self._saved.get(sense),
            self.settings.projector_width,
            self.decoder.config.hidden_size,
        )
        if saved and (place or merge):
            raise ConfigError(f"{self._folder} has its {sense} tower already. Unset model.{sense} and its merge.")
        if saved:
            place, (merge, width) = self._folder / folder_of(sense), self._saved_sizes(saved)
        elif place is None and merge:
            raise ConfigError(f"model.{sense}_merge needs model.{sense}.")
        elif place is None:
            return None
        source = self._sources[sense] = _TowerSource(sense, place, self.settings.trust_remote_code)

        def open_projector() -> StoredWeights:
            stored = StoredWeights(str(self._folder), [self._folder / PROJECTORS_FILE])
            return under(stored, PREFIXES["vision_projector" if sense == "vision" else "audio_projector"])

        return Tower(
            config=source.tower_config,
            processor=source.processor(self.settings.processor_options if sense == "vision" else {}),
            token=self.decoder.tokenizer.convert_tokens_to_ids(FEATURE_TOKENS[sense]),
            merge=merge or KINDS[source.tower_config.model_type].merge,
            projector_width=width or 2 * hidden_size,
            output_width=hidden_size,
            open_weights=source.tower_weights,
            open_projector=open_projector if saved else None,
        )

    def _saved_sizes(self, saved: Any) -> list[int]:
        sizes = [saved.get(key) if isinstance(saved, dict) else None for key in ("merge", "projector_width")]
        if len(valid := [size for size in sizes if isinstance(size, int) and size > 0]) < len(sizes):
            raise ModelError(f"{self._folder / COMPOSITION_FILE} is damaged. Export the run again.")
        return valid

    def fingerprints(self) -> dict[str, Any]:
        described: dict[str, Any] = dict.fromkeys(f"model.{sense}" for sense in SENSES)
        for sense, tower in self.towers.items():
            projector = tower.open_projector().fingerprint if tower.open_projector else ""
            described[f"model.{sense}"] = self._sources[sense].fingerprint + projector
            described[f"model.{sense}_merge"] = tower.merge
        return described | {"model.projector_width": self.settings.projector_width}


def open_source(settings: OmniModelConfig) -> OmniSource:
    is_export = settings.source and user_path(Path(settings.source, COMPOSITION_FILE)).is_file()
    is_nemotron = not is_export and ModelSource(settings).config.model_type == NEMOTRON_OMNI
    return NemotronSource(settings) if is_nemotron else ComposedSource(settings)
