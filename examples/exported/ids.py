"""Turns rows into the ids of an exported rowferry model. It needs numpy and xxhash.

    feeds = inputs(rows, json.loads(Path("config.json").read_bytes()))
    [scores] = onnxruntime.InferenceSession("model.onnx").run(None, feeds)

A row is a dict from the columns' names to their cells: text as in a CSV file, or numbers, lists and
None. For a model of libSVM files, it has `features`, such as "3:1 7:0.5". The cells are taken to be
valid, where rowferry checks them.

Each cell has a token, or one for each member of a list. Its id is the XXH3-64 of the token, with
the XXH3-64 of the field's `hashed_as` as the seed.
"""

import ast
import bisect
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as xxh3

Config = dict[str, Any]

NULLS = {"", "null", "none", "\\n", "nan", "nat", "<na>"}
MISSING = NULLS | {"na", "n/a", "#n/a", "?"}
TRUTHS = {"true": b"1", "false": b"0"}
ANSWERS = {"yes": b"1", "y": b"1", "t": b"1", "no": b"0", "n": b"0", "f": b"0"}
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
DAY = 86_400 * 10**9
TIME = re.compile(
    r"""[T\ ] (\d\d?) : (\d\d) (?: :(\d\d) )? (?: [.,](\d*) )? \s* (?: ([AP])M )? \s*
    (?: Z | UTC | ([-+]) (\d\d) :? (\d\d)? )? $""",
    re.IGNORECASE | re.VERBOSE,
)
OTHER_DATES = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%d %b %y", "%d %B %y", "%b %d %Y", "%B %d %Y"]
DAY_FIRST = ["%d %m %Y", "%d %m %y"]
MONTH_FIRST = ["%m %d %Y", "%m %d %y"]
QUOTED = r""" "(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*' """


def inputs(rows: Iterable[Mapping[str, Any]], config: Config) -> dict[str, NDArray[np.int64]]:
    """`ids` has the fields with one id, and `lists` the others, padded with 0."""
    fields = config["columns"]["fields"]
    singles = sum(field["type"] not in ("list", "multi", "features") for field in fields)
    examples = [row_ids(row, config["columns"]) for row in rows]
    longest = max((len(bag) for example in examples for bag in example[singles:]), default=1)
    ids = np.zeros((len(examples), singles), np.uint64)
    lists = np.zeros((len(examples), len(fields) - singles, longest), np.uint64)
    for at, example in enumerate(examples):
        ids[at] = [one for [one] in example[:singles]]
        for place, bag in enumerate(example[singles:]):
            lists[at, place, : len(bag)] = bag
    both = {"ids": ids, "lists": lists}
    return {name: array.view(np.int64) for name, array in both.items() if array.shape[1]}


def row_ids(row: Mapping[str, Any], columns: Config) -> list[list[int]]:
    """The ids of each field, in the model's order."""
    cells = {normalize("NFC", name.strip().lower()): cell for name, cell in row.items()}
    fields = columns["fields"]
    if (fields[-1]["name"], fields[-1]["hashed_as"]) == ("more features", "feature"):
        return feature_ids(cells["features"] or "", len(fields) - 1, columns.get("libsvm"))
    ids = []
    for field in fields:
        found = tokens(cells[field["hashed_as"]], field, columns)
        ids.append([xxh3(token, seed=xxh3(field["hashed_as"].encode())) for token in found])
    return ids


def feature_ids(line: str, slots: int, libsvm: Config | None) -> list[list[int]]:
    """Features fill the slots, and a list takes the rest. Version 1 has no `libsvm`."""
    words = (word.rpartition(":") for word in line.partition("#")[0].split())
    pairs = [(index, float(value)) for index, _, value in words if index not in ("", "qid")]
    pairs = [(index, value) for index, value in pairs if value and not math.isnan(value)]
    if libsvm:
        pairs.sort(key=lambda pair: ([(len(n), n) for n in pair[0].split(":")], pair[1]))
    pairs += [("", 1.0)] * (slots + 1 - len(pairs))
    ids = [feature_id(index, value, libsvm) for index, value in pairs]
    return [*([one] for one in ids[:slots]), ids[slots:]]


def feature_id(index: str, value: float, libsvm: Config | None) -> int:
    if not libsvm and value != 1:
        index += f":{'-' if value < 0 else '+'}:{math.floor(2 * math.log2(abs(value)))}"
    id_ = xxh3(index.encode(), seed=xxh3(b"feature"))
    cuts = libsvm["cuts"].get(str(id_)) if libsvm else None
    if not libsvm or (cuts is None and value > 0):
        return id_
    bucket = -1 if cuts is None else bisect.bisect_right(cuts, value)
    return xxh3(bucket.to_bytes(8, "little", signed=True), seed=id_)


def as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    is_missing = cell is None or str(cell) in ("nan", "NaT", "<NA>")
    return "" if is_missing else str(cell)


def tokens(value: Any, field: Config, columns: Config) -> list[bytes]:
    kind = field["type"]
    if isinstance(value, list | tuple | np.ndarray):
        texts = [as_text(member) for member in value]
        value = json.dumps(texts, ensure_ascii=False) if kind == "list" else "|".join(texts)
    raw = as_text(value).encode().strip()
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
        finite = max(-sys.float_info.max, min(float(number), sys.float_info.max))
        bucket = field.get("first_bucket", 0) + bisect.bisect_right(field.get("cuts", []), finite)
        return [bucket.to_bytes(8, "little", signed=True)]
    if kind in ("date", "timestamp"):
        instant = nanoseconds(text, columns["date_order"], kind)
        return [instant.to_bytes(16, "little", signed=True)]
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


def midnight(text: str, order: str | None) -> int:
    words = " ".join(re.findall(r"\w+", text))
    for form in OTHER_DATES + (MONTH_FIRST if order == "mdy" else DAY_FIRST + MONTH_FIRST):
        with suppress(ValueError):
            return (datetime.strptime(words, form) - datetime(1970, 1, 1)).days * DAY
    raise ValueError(f"{text!r} is not a date")


def nanoseconds(text: str, order: str | None, kind: str) -> int:
    time = TIME.search(text)
    if not time:
        return midnight(text, order)
    day = midnight(text[: time.start()], order)
    hour, minute, second, fraction, half, sign, zone_hours, zone_minutes = time.groups("")
    hours = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
    zone = int(f"{sign}1") * (60 * int(zone_hours or 0) + int(zone_minutes or 0))
    seconds = 60 * (60 * hours + int(minute) - zone) + int(second or 0)
    instant = day + seconds * 10**9 + int(fraction[:9].ljust(9, "0"))
    return day if kind == "date" and instant % DAY else instant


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
