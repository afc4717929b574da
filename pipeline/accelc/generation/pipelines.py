"""A diffusers pipeline, as parts: a UNet, with or without a text encoder before it and a VAE after it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from accelc.data.tokenizers import keep_tokenizer
from accelc.generation.parts import Generative, Part, samples_from
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.generation.description import DENOISER, IMAGE_DECODER, TEXT_ENCODER, Diffusion, Generation, Schedule
from accelc.runtime.memory import require_memory
from accelc.runtime.tensors import Arrays
from accelc.sources.options import SourceOptions, parse_shape
from accelc.sources.pytorch.adapter import prepared
from accelc.sources.pytorch.exporter import Outputs

_SCHEDULERS = {"dpm++": "DPMSolverMultistepScheduler", "euler": "EulerDiscreteScheduler", "ddim": "DDIMScheduler"}
_ASSUMED = {
    "thresholding": False, "algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint",
    "lower_order_final": True, "euler_at_final": False, "use_lu_lambdas": False, "use_exponential_sigmas": False,
    "use_beta_sigmas": False, "use_flow_sigmas": False, "interpolation_type": "linear", "timestep_type": "discrete",
}  # fmt: skip
"""Settings of those schedulers that accelc has no others for."""
_KNOWN = {"unet", "scheduler", "text_encoder", "tokenizer", "vae", "safety_checker", "feature_extractor"}
_SUPPORTED = "accelc takes Stable Diffusion 1 and 2 from text to image, and a UNet without text, such as DDPM's."
_BYTES_FOR_A_PIXEL = 8192
"""What Stable Diffusion's VAE needs while it runs."""


class DiffusersPipeline(Generative):
    def __init__(self, pipeline: Any, options: SourceOptions, is_ours: bool) -> None:
        self._components = parts = {name: part for name, part in pipeline.components.items() if part is not None}
        networks = [name for name in ("unet", "text_encoder", "vae") if name in parts]
        parts |= {name: prepared(parts[name], options, is_ours) for name in networks}
        unet, refusal = parts.get("unet"), f"accelc cannot generate with a {type(pipeline).__name__}"
        if unet is None or parts.keys() - _KNOWN:
            problem = f"has a {min(parts.keys() - _KNOWN)}" if parts.keys() - _KNOWN else "has no UNet"
            raise InputError(f"{refusal}, which {problem}.", _SUPPORTED)
        takes_text = "cross_attention_dim" in unet.config
        if takes_text and not {"text_encoder", "tokenizer"} <= parts.keys():
            raise InputError(f"{refusal} that lacks its text encoder or its tokenizer.")
        conditions = ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim")
        if unet.config.in_channels != unet.config.out_channels or any(map(unet.config.get, conditions)):
            raise InputError(f"{refusal}, whose UNet takes more than noise, a time and a text.", _SUPPORTED)
        if not hasattr(pipeline.scheduler, "alphas_cumprod"):
            raise InputError(f"{refusal} whose scheduler is a {type(pipeline.scheduler).__name__}.", _SUPPORTED)
        if "safety_checker" in parts:
            warnings.warn("The pipeline's safety checker is left out, so images are not filtered.", AccelcWarning, 2)
        self.modules = [parts[name] for name in networks]
        self._sides = self._latent_sides(options.shapes)

    def parts(self) -> list[Part]:
        unet, vae, encoder = map(self._components.get, ("unet", "vae", "text_encoder"))
        assert unet is not None
        random = np.random.default_rng(0)

        def part(name: str, module: Any, call: Outputs, *inputs: Arrays) -> Part:
            return Part(name, module, call, inputs[0], samples_from(call, *inputs))

        def noise(batch: int) -> Any:
            return random.standard_normal((batch, unet.config.in_channels, *self._sides), np.float32)

        def encode(inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {"text": encoder(inputs["tokens"])[0]}  # type: ignore[misc]

        def decode(inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {"image": vae.decode(inputs["latents"] / vae.config.scaling_factor)[0]}  # type: ignore[union-attr]

        others, text = [], {}
        if encoder:
            tokens = random.integers(encoder.config.vocab_size, size=(2, 1, self._length))
            others.append(part(TEXT_ENCODER, encoder, encode, *({"tokens": each} for each in tokens)))
            text = {"text": encode({"tokens": torch.tensor(tokens[:, 0])})["text"].numpy()}
        if vae:
            others.append(part(IMAGE_DECODER, vae, decode, {"latents": noise(1)}))
        inputs = {"noisy": noise(2 if encoder else 1), "time": np.array([437.25], np.float32)} | text
        return [part(DENOISER, unet, lambda given: {"prediction": unet(*given.values())[0]}, inputs), *others]

    def description(self) -> Generation:
        import diffusers

        own = self._components["scheduler"]
        kind = type(own).__name__.replace("DDPM", "DDIM").replace("EulerAncestral", "Euler")
        names = sorted(_SCHEDULERS, key=lambda name: _SCHEDULERS[name] != kind)
        configs = {name: getattr(diffusers, _SCHEDULERS[name]).from_config(own.config).config for name in names}
        if type(own).__name__ != _SCHEDULERS[names[0]]:
            warnings.warn(f"accelc has no {type(own).__name__}, so its default is {names[0]}.", AccelcWarning, 2)
        others = {
            key for config in configs.values() for key, value in _ASSUMED.items() if config.get(key, value) != value
        }
        if others:
            message = (
                f"The scheduler's {', '.join(sorted(others))} is not applied, so images may differ from diffusers'."
            )
            warnings.warn(message, AccelcWarning, 2)
        schedules = {name: _schedule_of(name, config) for name, config in configs.items()}
        predicts = own.config.get("prediction_type", "epsilon")
        return Generation(diffusion=Diffusion(tuple(own.alphas_cumprod.tolist()), predicts, schedules))

    def tokenizer(self) -> str | None:
        from tokenizers import Tokenizer

        if "text_encoder" not in self._components:
            return None
        own = self._components["tokenizer"]
        return keep_tokenizer(
            Tokenizer.from_str(own.backend_tokenizer.to_str()), own.pad_token_id, "right", self._length
        )

    @property
    def _length(self) -> int:
        limit = self._components["text_encoder"].config.max_position_embeddings
        return int(min(self._components["tokenizer"].model_max_length, limit))

    def _latent_sides(self, shapes: tuple[str, ...]) -> tuple[int, ...]:
        unet, vae = self._components["unet"].config, self._components.get("vae")
        scale = 2 ** (len(vae.config.block_out_channels) - 1) if vae else 1
        if not shapes:
            return tuple(np.broadcast_to(unet.sample_size, 2).tolist())
        multiple, sides = scale * 2 ** (len(unet.block_out_channels) - 1), parse_shape(shapes[0]).sizes
        if len(shapes) > 1 or len(sides) != 2 or any(side % multiple for side in sides):
            hint = f"Give the height and the width once, like 512x768, both multiples of {multiple}."
            raise InputError(f"--shape {shapes[-1]} is no size for this pipeline's images.", hint)
        require_memory(f"An image of {shapes[0]}", _BYTES_FOR_A_PIXEL * sides[0] * sides[1], "Give a smaller --shape.")
        return tuple(side // scale for side in sides)


def _schedule_of(name: str, config: Any) -> Schedule:
    spacing = config.timestep_spacing, config.steps_offset
    if name == "ddim":
        return Schedule(
            *spacing, config.set_alpha_to_one, clip=config.clip_sample_range if config.clip_sample else None
        )
    return Schedule(*spacing, config.final_sigmas_type == "zero", bool(config.use_karras_sigmas))
