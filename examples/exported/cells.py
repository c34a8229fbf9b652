"""Turns a cell into the tokens that rowferry hashes. See docs/columns.md.

This reads ISO dates, and lists as `a|b` or as JSON and Python write them. rowferry reads more.
"""

import ast
import bisect
import json
import math
import re
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from unicodedata import normalize

Config = dict[str, Any]

NULLS = {"", "null", "none", "\\n", "nan", "nat", "<na>"}
MISSING = NULLS | {"na", "n/a", "#n/a", "?"}
TRUTHS = {"true": b"1", "false": b"0"}
ANSWERS = {"yes": b"1", "y": b"1", "t": b"1", "no": b"0", "n": b"0", "f": b"0"}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
DAY = 86_400 * 10**9


def tokens(cell: str, field: Config, columns: Config) -> list[bytes]:
    kind = field["type"]
    raw = cell.encode().strip()
    text = normalize("NFC", raw.decode())
    number = text.replace(",", ".") if columns["decimal_comma"] else text
    if kind in ("id", "multi", "numeric"):
        return tokens_of_version_1(raw, number, kind)
    if kind == "list":
        return [member_token(member) for member in members(text)]
    if kind == "text" or text in field.get("words", []):
        return [text.encode()]
    if text.lower() in MISSING:
        return [b""]
    if kind == "quantity":
        value = max(-sys.float_info.max, min(float(number), sys.float_info.max))
        return [bisect.bisect_right(field.get("cuts", []), value).to_bytes(8, "little")]
    if kind in ("date", "timestamp"):
        return [nanoseconds(text, kind == "date").to_bytes(16, "little", signed=True)]
    words = TRUTHS | ANSWERS if kind == "boolean" else TRUTHS
    return [whole(number) or words.get(text.lower(), text.encode())]


def tokens_of_version_1(raw: bytes, number: str, kind: str) -> list[bytes]:
    if kind != "numeric":
        return [member.strip() for member in raw.split(b"|")] if kind == "multi" else [raw]
    if number.lower() in MISSING:
        return [b""]
    bucket = math.copysign(math.log1p(abs(float(number))) ** 2, float(number))
    return [int(max(-(2**63), min(bucket, 2**63 - 1))).to_bytes(8, "little", signed=True)]


def whole(text: str) -> bytes | None:
    if not NUMBER.fullmatch(text):
        return None
    value = Decimal(text)
    is_short = "e" not in text.lower() or value.adjusted() < 20
    return str(int(value)).encode() if is_short and value == int(value) else None


def nanoseconds(text: str, is_date: bool) -> int:
    time = datetime.fromisoformat(text.removesuffix(" UTC"))
    since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    fraction = re.search(r":\d\d\.(\d{1,9})", text)
    instant = since // timedelta(seconds=1) * 10**9
    instant += int(fraction[1].ljust(9, "0")) if fraction else 0
    if is_date and instant % DAY:
        return (time.date() - datetime(1970, 1, 1).date()).days * DAY
    return instant


def members(text: str) -> list[str]:
    if not (text.startswith("[") and text.endswith("]")):
        bare = [member.strip() for member in text.split("|")]
        return ["" if member.lower() in NULLS else member for member in bare]
    try:
        values = json.loads(text)
    except ValueError:
        # Python would join numpy's ['a' 'b'] into one string.
        if re.search(r"""['"]\s+['"]""", text):
            raise ValueError(f"write the list {text} with commas") from None
        values = ast.literal_eval(text)
    return ["" if value is None else str(value).strip() for value in values] or [""]


def member_token(text: str) -> bytes:
    if "." in text and not re.match(r"[-+]?0\d", text) and (digits := whole(text)):
        return digits
    return (text.lower() if text.lower() in TRUTHS else normalize("NFC", text)).encode()
