"""The public modules, by their page of the API reference. `module:name` makes only that name public."""

PAGES = {
    "Training and exporting": (
        "bridge.training.recipes",
        "bridge.training.train",
        "bridge.training.check",
        "bridge.training.verify",
        "bridge.training.evaluation",
        "bridge.training.export",
        "bridge.training.sampling",
        "bridge.data.prepare",
        "bridge.errors",
    ),
    "Config classes": ("bridge.training.config",),
    "Callbacks": (
        "bridge.training.callbacks",
        "bridge.training.state:GlobalState",
        "bridge.training.runtime.distributed:Runtime",
    ),
    "Tasks": (
        "bridge.training.task",
        "bridge.training.building:megatron_config",
        "bridge.data.order:cycle",
        "bridge.data.report:DataReport",
        "bridge.nn.single_stage",
        "bridge.nn.pieces:Piece",
        "bridge.nn.pieces:whole",
        "bridge.nn.layers",
    ),
    "Model families": (
        "bridge.models.language.families",
        "bridge.models.language.families.llama",
        "bridge.models.language.architecture",
    ),
    "Omni": ("bridge.training.nemotron_omni_step", "bridge.models.nemotron_omni.batches"),
    "Diffusion": (
        "bridge.diffusion.data.common.diffusion_sample",
        "bridge.diffusion.data.packing",
        "bridge.diffusion.flow",
    ),
    "BAGEL": ("bridge.models.bagel.data.packing", "bridge.models.bagel.data.energon"),
    "Inspection": ("bridge.inspect.report:write_report", "bridge.training.tensor_inspect"),
    "Oumi builders": ("bridge.builders", "bridge.builders.configs", "bridge.builders.registry"),
}
MODULES = tuple(entry for entries in PAGES.values() for entry in entries)
