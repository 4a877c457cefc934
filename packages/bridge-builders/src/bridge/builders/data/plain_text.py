"""TRL gives a prompt that is a plain string no chat template, for GRPO and KTO as for DPO."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.data.cells import as_text, with_plain_names
from bridge.data.columns import Leftovers
from bridge.data.config import ColumnsConfig
from bridge.data.records import Preference, Record
from bridge.data.uses import DetailedChat, RowUse, details_of


@dataclass
class PlainText(DetailedChat):
    prompt: str = field(kw_only=True)
    replies: list[str] = field(kw_only=True)


class TrlRowUse(RowUse):
    def read(
        self, row: Any, named: ColumnsConfig, media_folder: Path | None, among_instructions: bool
    ) -> tuple[Record, Leftovers]:
        record, leftovers = super().read(row, named, media_folder, among_instructions)
        details = details_of(record)
        chat: Any = record.prompt if isinstance(record, Preference) else record
        if details is None or not details.has_text_prompt or len(details.prompt) > 1 or chat.media or chat.tools:
            return record, leftovers

        if self.kind == "prompts":
            reply_columns = []
        else:
            reply_columns = ["chosen", "rejected"] if isinstance(record, Preference) else ["completion"]
        cells = with_plain_names(row)
        columns = ["prompt", *reply_columns]
        if not all(isinstance(cells.get(name), str | int | float) for name in columns):
            return record, leftovers
        prompt, *replies = (as_text(cells[name], f"the column {name!r}") for name in columns)
        if any(text.startswith("[{") for text in (prompt, *replies)):  # messages, as a CSV file holds them
            return record, leftovers
        return PlainText(chat.messages, details=details, prompt=prompt, replies=replies), leftovers
