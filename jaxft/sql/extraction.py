"""Finds the query in a model's answer."""

import contextlib
import itertools
import re
import sqlite3

_FENCE = re.compile(
    r"```(?:[ \t]*(sqlite3?|sql)\b|(?!select\b)([\w+-]*)[ \t\r]*\n)?(.*?)(?:```|\Z)", re.S | re.I
)
_OPENS_A_QUERY = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*(?:select|with)\b", re.S | re.I)
# In prose the two words are SQL only in capitals, or where a line or a quotation starts.
_START_IN_PROSE = re.compile(r"\b(?:SELECT|WITH)\s|(?:^[ \t]*|(?<=[:`]) *)(?i:select|with)\s", re.M)
_GOES_ON = re.compile(
    r"\s*(?:[(),*=<>+/|]|(?:SELECT|FROM|WHERE|GROUP|HAVING|ORDER|LIMIT|UNION|INTERSECT|EXCEPT|AND|OR|ON|JOIN|"
    r"INNER|LEFT|RIGHT|CROSS|INSERT|UPDATE|DELETE|DROP|CREATE|ALTER|ATTACH|PRAGMA)\b(?!\s*:))"
)
_SYNTAX_ERRORS = ("syntax error", "unrecognized token", "incomplete input", "one statement at a time")
# Bounds the work on an answer that runs on.
_MOST_TRIES = 40


def extract_sql(reply: str) -> str:
    """The last Markdown block that holds SQL, closed or not. Without one, the last statement in the prose."""
    # In a bare query, three backticks in a row belong to a quoted name or a string.
    is_bare = re.match(r"\s*(SELECT|WITH)\s", reply) and "\n```" not in reply
    blocks = [(own or other, text.strip()) for own, other, text in ([] if is_bare else _FENCE.findall(reply))]
    queries = [text for _, text in blocks if _OPENS_A_QUERY.match(text)]
    labelled = [text for language, text in blocks if text and "sql" in language.lower()]
    if queries or labelled:
        return (queries or labelled)[-1]
    whole = reply.strip().removesuffix("\n```").strip()
    if _parses(whole):
        return whole
    return _last_statement(whole) or next((text for _, text in blocks if text), whole)


def _last_statement(text: str) -> str:
    found, end = "", 0
    for start in list(_START_IN_PROSE.finditer(text))[:_MOST_TRIES]:
        # A query that follows a bracket or UNION is a part of another, even if that one is broken.
        is_part = re.search(r"(\(|\b(UNION|ALL|INTERSECT|EXCEPT))\s*\Z", text[: start.start()][-40:])
        if start.start() >= end and not is_part and (statement := _statement_at(text, start.start())):
            found, end = statement.strip(), start.start() + len(statement)
    return found


def _statement_at(text: str, start: int) -> str:
    """The longest statement from there that ends where prose begins. A broken one is not cut to parse."""
    rest = text[start:]
    ends = [
        found.end() if found[0] == ";" else found.start()
        for found in re.finditer(r";|\.\s|\.\Z|`|\n|\Z", rest)
    ]
    if not text[:start].endswith("`"):
        ends = [end for end in ends if rest[end : end + 1] != "`"]
    for end in reversed(ends[:_MOST_TRIES]):
        statement = rest[:end]
        is_lower_case = statement.lstrip()[:1].islower()
        goes_on = _GOES_ON.match(rest[end:].upper() if is_lower_case else rest[end:])
        is_sql = statement.lstrip()[:4].isupper() or re.search(
            r"\bFROM\b" + (r"|\bfrom\b" if is_lower_case else ""), statement
        )
        if is_sql and not goes_on and _parses(statement):
            return statement
    return ""


def _parses(sql: str) -> bool:
    """Whether SQLite takes it for one query, whatever it names. Nothing is run."""
    ends = (found.end() for found in re.finditer(r";(?!\s*(?:--|/\*|\Z))", sql))
    if "\0" in sql or not _OPENS_A_QUERY.match(sql):
        return False
    if any(sqlite3.complete_statement(sql[:end]) for end in itertools.islice(ends, _MOST_TRIES)):
        return False  # SQLite would stop at a name that it lacks, and not see that more follows.
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute(f"EXPLAIN {sql}")
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            return not any(phrase in str(error) for phrase in _SYNTAX_ERRORS)
    return True
