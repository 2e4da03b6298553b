"""Converts a Google Merchant feed in RSS or Atom to JSON Lines, in bounded memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.parsers import expat

import msgspec

MAX_ENTRY_CHARACTERS = 1 << 20
MAX_ELEMENT_DEPTH = 32
_ENTRY_NAMES = "item", "entry"
_ATOM_ALIASES = {"summary": "description", "content": "description"}
_BYTE_ORDER_MARK_BYTES = b"\xef\xbb\xbf\xff\xfe\0"


def is_xml(head: bytes) -> bool:
    """Return whether `head`, the start of a file in UTF-8, UTF-16 or a single-byte encoding, opens an XML feed."""
    return head[:256].translate(None, _BYTE_ORDER_MARK_BYTES).lstrip().startswith((b"<?xml", b"<rss", b"<feed", b"<!"))


def convert_feed_to_json_lines(source_path: Path, target_path: Path) -> None:
    """Write each `item` or `entry` as one object, on the line where it starts unless that line has an earlier one.

    Element names lose their namespace prefix, and a repeated element becomes a list. Elements that have children,
    such as `g:shipping`, are omitted. Raises `ValueError` if the XML is malformed or declares an entity.
    """
    with source_path.open("rb") as source, target_path.open("wb") as target:
        converter = _FeedConverter(target.write)
        try:
            converter.parser.ParseFile(source)
        except (expat.ExpatError, LookupError) as error:  # LookupError is an unknown encoding
            raise ValueError(f"the XML is invalid: {error}") from None
    if not converter.written_line_count:
        raise ValueError("the XML has no <item> or <entry> element")


class _FeedConverter:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self.written_line_count = write, 0
        self._depth = self._entry_depth = 0  # `_entry_depth` is 0 outside an entry
        self._plain_fields: dict[str, Any] = {}
        self._prefixed_fields: dict[str, Any] = {}  # `g:id` takes precedence over Atom's `id`
        self._text, self._is_leaf, self._character_count = "", False, 0
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start_element, self._end_element
        self.parser.CharacterDataHandler = self._append_text
        self.parser.EntityDeclHandler = self._reject_entity

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_ELEMENT_DEPTH:
            raise self._build_error(f"elements are nested more than {MAX_ELEMENT_DEPTH} levels deep")
        if self._entry_depth:
            self._character_count += len(name)
            if self._depth == self._entry_depth + 1:
                self._text, self._is_leaf = attributes.get("href", ""), True
            elif name.startswith("g:"):  # Other children are markup inside a description.
                self._is_leaf = False
        elif name.rpartition(":")[2] in _ENTRY_NAMES:
            self._entry_depth, self._character_count = self._depth, 0
            if (blank_line_count := self.parser.CurrentLineNumber - self.written_line_count - 1) > 0:
                self._write(b"\n" * blank_line_count)
                self.written_line_count += blank_line_count

    def _append_text(self, text: str) -> None:
        if self._is_leaf:
            self._text += text
            self._character_count += len(text)
            self._check_entry_size()

    def _end_element(self, name: str) -> None:
        self._depth -= 1
        if self._depth == self._entry_depth and self._is_leaf:
            self._is_leaf = False
            if text := self._text.strip():
                prefix, _, name = name.rpartition(":")
                fields = self._prefixed_fields if prefix else self._plain_fields
                if (previous := fields.get(name)) is None:
                    fields[name] = text
                elif isinstance(previous, list):
                    previous.append(text)
                else:
                    fields[name] = [previous, text]
        elif self._depth < self._entry_depth:
            entry = {_ATOM_ALIASES.get(key, key): value for key, value in self._plain_fields.items()}
            self._write(msgspec.json.encode(entry | self._prefixed_fields) + b"\n")
            self.written_line_count += 1
            self._entry_depth, self._plain_fields, self._prefixed_fields = 0, {}, {}

    def _check_entry_size(self) -> None:
        if self._character_count > MAX_ENTRY_CHARACTERS:
            raise self._build_error(f"an entry has more than {MAX_ENTRY_CHARACTERS} characters")

    def _reject_entity(self, name: str, *_: object) -> None:
        raise self._build_error(f"the entity declaration {name!r} is not allowed")

    def _build_error(self, reason: str) -> ValueError:
        return ValueError(f"line {self.parser.CurrentLineNumber}: {reason}")
