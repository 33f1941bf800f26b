"""Finds the query in a model's answer."""

import contextlib
import functools
import itertools
import re
import sqlite3
from collections.abc import Callable

_FENCE = re.compile(
    r"```(?:[ \t]*(sqlite3?|sql)\b|(?!select\b)([\w+-]*)[ \t\r]*\n)?(.*?)(?:```|\Z)", re.S | re.I
)
_OPENS_A_QUERY = re.compile(r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*(?:select|with)\b", re.S | re.I)
# In prose the two words are SQL only in capitals, or where a line or a quotation starts.
_START_IN_PROSE = re.compile(r"\b(?:SELECT|WITH)\s|(?:^[ \t]*|(?<=[:`]) *)(?i:select|with)\s", re.M)
_CLAUSES = (
    "FROM|WHERE|GROUP|HAVING|ORDER|LIMIT|OFFSET|FETCH|QUALIFY|WINDOW|UNION|INTERSECT|EXCEPT|AND|OR|ON|JOIN|"
    "INNER|LEFT|RIGHT|CROSS|FULL"
)
_STATEMENTS = "SELECT|INSERT|UPDATE|DELETE|DROP|CREATE|ALTER|ATTACH|PRAGMA"
_SQL_WORDS = f"{_CLAUSES}|{_STATEMENTS}"
# Where a statement in prose may end. A line break ends it only before what is clearly no SQL.
_END = re.compile(
    rf";(?!\s*(?:{_STATEMENTS}|{_STATEMENTS.lower()})\s)"
    rf"|(?=\.\s|\.?\s*\Z|\s*</\w+>|\n\s*(?:```|\*\*|#)|\n[ \t]*(?!(?i:{_CLAUSES})\s)[A-Z][a-z]*[ ,:']+[a-z\n]"
    rf"|\n[ \t\r]*\n(?!\s*(?:[),=<+/|]|(?:{_SQL_WORDS}|{_SQL_WORDS.lower()})\b(?!\s*:))))"
)
_QUOTES = ("`", '"', "**")
_SYNTAX_ERRORS = ("syntax error", "unrecognized token", "incomplete input", "one statement at a time")
# Bounds the work on an answer that runs on.
_MOST_TRIES = 40


def extract_sql(reply: str, dialect: str = "SQLite") -> str:
    """The last Markdown block that holds SQL, closed or not. Without one, the last statement in the prose."""
    parses = _parses if dialect == "SQLite" else functools.partial(_parses_in, dialect)
    # In a bare query, three backticks in a row belong to a quoted name or a string.
    is_bare = re.match(r"\s*(SELECT|WITH)\s", reply) and "\n```" not in reply
    blocks = [(own or other, text.strip()) for own, other, text in ([] if is_bare else _FENCE.findall(reply))]
    labelled = [text for language, text in blocks if text and "sql" in language.lower()]
    opening = [text for _, text in blocks if _OPENS_A_QUERY.match(text)]
    if queries := [text for text in opening if text in labelled or parses(text)] or opening or labelled:
        return queries[-1]
    whole = reply.strip().removesuffix("\n```").strip()
    if parses(whole):
        return whole
    return _last_statement(whole, parses) or next((text for _, text in blocks if text), whole)


def _last_statement(text: str, parses: Callable[[str], bool]) -> str:
    found, end = "", 0
    for start in list(_START_IN_PROSE.finditer(text))[:_MOST_TRIES]:
        # A query that follows a bracket or UNION is a part of another, even if that one is broken.
        is_part = re.search(r"(\(|\b(UNION|ALL|INTERSECT|EXCEPT))\s*\Z", text[: start.start()][-40:])
        if start.start() >= end and not is_part and (statement := _statement_at(text, start.start(), parses)):
            # An explanation quotes pieces of the query before it.
            is_piece = statement.strip() in found or (_has_from(found) and not _has_from(statement))
            found, end = found if is_piece else statement.strip(), start.start() + len(statement)
    return found


def _statement_at(text: str, start: int, parses: Callable[[str], bool]) -> str:
    """The first statement from there that ends where prose begins. A broken one is not cut to parse."""
    rest = text[start:]
    ends = [found.end() for found in _END.finditer(rest)]
    for quote in _QUOTES:
        if text[:start].endswith(quote):
            ends += [found.start() for found in re.finditer(re.escape(quote), rest)]
    for end in sorted(ends)[:_MOST_TRIES]:
        statement = rest[:end]
        if (statement.lstrip()[:4].isupper() or _has_from(statement)) and parses(statement):
            return statement
    return ""


def _has_from(statement: str) -> bool:
    """Whether it has that word as SQL does. A sentence that opens with "Select" has it in another case."""
    return bool(re.search(r"\b(FROM|from)\b" if statement.lstrip()[:1].islower() else r"\bFROM\b", statement))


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


def _parses_in(dialect: str, sql: str) -> bool:
    import sqlglot  # Here, since scoring on SQLite needs only the standard library.

    try:
        statements = sqlglot.parse(sql, {"PostgreSQL": "postgres", "DuckDB": "duckdb"}[dialect])
    except (sqlglot.errors.SqlglotError, RecursionError):
        return False
    count = sum(not isinstance(each, sqlglot.exp.Semicolon | None) for each in statements)
    return count == 1 and bool(_OPENS_A_QUERY.match(sql))
