"""`task=dpo`, which is the language task with `objective=dpo`."""

from bridge.models.language.task import LanguageTask


class DpoTask(LanguageTask):
    default_objective = "dpo"
