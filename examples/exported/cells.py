"""Turns a cell into the tokens that rowferry hashes. See docs/columns.md.

It takes the cells to be valid, where rowferry checks them.
"""

import ast
import bisect
import json
import math
import re
import sys
from contextlib import suppress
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
DAY_FIRST = ["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d/%m/%y"]
MONTH_FIRST = ["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y", "%m/%d/%y"]
OTHER_DATES = ["%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%Y/%m/%d"]
TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
QUOTED = r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """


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
        bucket = field.get("first_bucket", 0) + bisect.bisect_right(field.get("cuts", []), value)
        return [bucket.to_bytes(8, "little", signed=True)]
    if kind in ("date", "timestamp"):
        return [
            nanoseconds(time_of(text, columns["date_order"]), text, kind).to_bytes(
                16, "little", signed=True
            )
        ]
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


def time_of(text: str, order: str | None) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text.removesuffix(" UTC"))
    for date in (MONTH_FIRST if order == "mdy" else DAY_FIRST + MONTH_FIRST) + OTHER_DATES:
        for time in TIMES:
            with suppress(ValueError):
                return datetime.strptime(text, date + time)
    raise ValueError(f"{text!r} is not a date")


def nanoseconds(time: datetime, text: str, kind: str) -> int:
    since = time.replace(tzinfo=time.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    fraction = re.search(r":\d\d\.(\d{1,9})", text)
    instant = since // timedelta(seconds=1) * 10**9
    instant += int(fraction[1].ljust(9, "0")) if fraction else 0
    if kind == "date" and instant % DAY:
        return (time.date() - datetime(1970, 1, 1).date()).days * DAY
    return instant


def members(text: str) -> list[str]:
    ends = text[:1] + text[-1:]
    if text in ("()", "set()"):
        found = []
    elif ends in ("[]", "{}") or (ends == "()" and "," in text):
        inner = re.sub(rf"np\.\w+\(({QUOTED}|[^)]*)\)", r"\1", text[1:-1], flags=re.VERBOSE)
        # numpy puts only spaces between its members.
        bare = re.sub(QUOTED, " ", inner, flags=re.VERBOSE).lower().split()
        is_numpy = all(NUMBER.fullmatch(word) or word in NULLS | set(TRUTHS) for word in bare)
        unquoted = r"\S+" if is_numpy else r"[^,\s][^,]*"
        found = re.findall(f"{QUOTED}|{unquoted}", inner, re.VERBOSE)
    else:
        return [unless_null(member) for member in text.split("|")]
    return [unquote(it) if it[0] in "\"'" else unless_null(it) for it in found] or [""]


def unless_null(member: str) -> str:
    return "" if member.strip().lower() in NULLS else member.strip()


def unquote(member: str) -> str:
    with suppress(ValueError):
        return str(json.loads(member)).strip()
    return str(ast.literal_eval(member)).strip()


def member_token(text: str) -> bytes:
    if "." in text and not re.match(r"[-+]?0\d", text) and (digits := whole(text)):
        return digits
    return (text.lower() if text.lower() in TRUTHS else normalize("NFC", text)).encode()
