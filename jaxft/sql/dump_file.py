"""The tables, views, keys and comments in a file that `pg_dump` wrote."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.tokens import Token

from jaxft.errors import UserError, first_line
from jaxft.readers import files
from jaxft.sql.catalogued import Catalogue
from jaxft.sql.schema import Table
from jaxft.system import terminal

POSTGRES = sqlglot.Dialect.get_or_raise("postgres")
_CONSTRAINT = re.compile(
    r"(CONSTRAINT|PRIMARY KEY|FOREIGN KEY|UNIQUE|CHECK|EXCLUDE(?=\s*\(| USING)|NOT NULL)\b", re.I
)
_AFTER_TYPE = re.compile(
    r"\s+(?:NOT|NULL|DEFAULT|COLLATE|GENERATED|CONSTRAINT|CHECK|UNIQUE|PRIMARY|REFERENCES|OPTIONS)\b", re.I
)
# A table's rows, and psql's own commands.
_NOT_SQL = re.compile(r"^COPY [^\n]* FROM stdin;\n.*?^\\\.$|^\\[^\n]*", re.M | re.S)
_WANTED = re.compile(
    r"CREATE (OR REPLACE )?(UNLOGGED |FOREIGN |MATERIALIZED )?(TABLE|VIEW) "
    r"|COMMENT ON (TABLE|VIEW|MATERIALIZED VIEW|COLUMN) "
    r"|ALTER TABLE .* (PRIMARY KEY|FOREIGN KEY|ATTACH PARTITION) "
)
logging.getLogger("sqlglot").setLevel(logging.ERROR)


@functools.lru_cache(8)
def read_tables(path: Path, stamp: object) -> list[Table]:
    text, found = _NOT_SQL.sub(lambda m: "\n" * m[0].count("\n"), files.read_whole(path)) + "\n;", _Found()
    try:
        statements = [*_split(POSTGRES.tokenize(text), sqlglot.TokenType.SEMICOLON)]
    except sqlglot.errors.TokenError as error:
        raise UserError(f"{path} is cut short, or is not PostgreSQL's SQL: {first_line(error)}") from None
    for tokens in statements:
        if not _WANTED.match(words := " ".join(each.text.upper() for each in tokens) + " "):
            continue
        try:
            found.add(text, tokens, words)
        except (sqlglot.errors.SqlglotError, ValueError):
            problem = (
                f"{path}, line {tokens[0].line}: cannot read {' '.join(_source(text, tokens).split()):.80}"
            )
            if not re.match(r"CREATE (\w+ ){0,2}VIEW ", words):
                raise UserError(
                    f"{problem}. Mend that statement, or name the server as the database."
                ) from None
            terminal.warn(f"{problem}. That view is left out.")
    if not (tables := found.catalogue().assembled()):
        raise UserError(f"{path} has no CREATE TABLE. Write it with: pg_dump --schema-only DATABASE")
    return tables


class _Found:
    def __init__(self) -> None:
        self._columns: dict[str, dict[str, str]] = {}
        self._keys, self._comments = list[Any](), dict[str, str]()

    def catalogue(self) -> Catalogue:
        columns, comment = self._columns, self._comments.get
        return Catalogue(
            [(name, comment(name), False) for name in columns],
            [
                (name, *each, comment(f"{name}.{each[0]}"))
                for name in columns
                for each in columns[name].items()
            ],
            self._keys,
        )

    def add(self, text: str, tokens: Sequence[Token], words: str) -> None:
        source = re.sub(r"\b(NOT VALID|WITH (NO DATA|\w+ CHECK OPTION))$", "", _source(text, tokens))
        source = re.sub(r"(ON DELETE SET \w+) \(.*?\)", r"\1", source)
        if re.match(r"CREATE (\w+ )?TABLE ", words):
            self._add_table(text, tokens)
        elif words.startswith("ALTER") and " ATTACH PARTITION " in words:
            name = re.split(r"(?i)ATTACH PARTITION | FOR VALUES| DEFAULT$", source)[1]
            self._columns.pop(_table_name(name), None)
        elif isinstance(tree := _parsed(source), exp.Comment):
            self._comments[_written(tree.this)] = tree.expression.name
        elif isinstance(tree, exp.Create):
            listed = tree.this.expressions or [
                each.args.get("alias") or (each.this if isinstance(each, exp.Column) else None)
                for each in tree.expression.selects
            ]
            named = (each for each in listed if each and not each.is_star)
            self._columns[_written(tree.this)] = {_written(each): "" for each in named}
        else:
            self._keys += [(_written(tree.this), *key) for key in _keys(tree)]

    def _add_table(self, text: str, tokens: Sequence[Token]) -> None:
        """Types stay as they are written, since sqlglot lacks some and renames others."""
        words = [_source(text, [each]).upper() for each in tokens]
        first, opening = words.index("TABLE") + 1, words.index("(")
        closing = next((n for n, depth in enumerate(_depths(tokens)) if n > opening and not depth), 0)
        if not closing:
            raise ValueError("The list of columns does not end.")
        name = _table_name(re.sub("(?i)^IF NOT EXISTS ", "", _source(text, tokens[first:opening])))
        own = self._columns[name] = {}
        if parents := re.match(r"\) INHERITS \((.*?)\)", " ".join(_source(text, tokens[closing:]).split())):
            for parent in parents[1].split(","):
                own |= self._columns.get(_table_name(parent), {})
        for part in _split(tokens[opening + 1 : closing], sqlglot.TokenType.COMMA):
            if not _CONSTRAINT.match(source := _source(text, part)):
                column, rest = _source(text, part[:1]), source[part[0].end + 1 - part[0].start :]
                kind = _AFTER_TYPE.split(rest)[0]
                own[column if column.startswith('"') else column.lower()] = kind.strip().replace(
                    "public.", ""
                )
                source = f"{column} text{rest[len(kind) :]}"
            if {each.token_type for each in part} & {
                sqlglot.TokenType.PRIMARY_KEY,
                sqlglot.TokenType.REFERENCES,
            }:
                self._keys += [(name, *key) for key in _keys(_parsed(f"CREATE TABLE t ({source})"))]


def _depths(tokens: Sequence[Token]) -> Iterator[int]:
    """How many brackets are open after each token."""
    steps = {"L_PAREN": 1, "L_BRACKET": 1, "R_PAREN": -1, "R_BRACKET": -1}
    return itertools.accumulate(steps.get(each.token_type.name, 0) for each in tokens)


def _split(tokens: Sequence[Token], separator: sqlglot.TokenType) -> Iterator[Sequence[Token]]:
    """A comma separates only outside brackets."""
    depths = _depths(tokens) if separator == sqlglot.TokenType.COMMA else [0] * len(tokens)
    ends = [n for n, depth in enumerate(depths) if tokens[n].token_type == separator and not depth]
    return filter(
        None, (tokens[start + 1 : end] for start, end in itertools.pairwise([-1, *ends, len(tokens)]))
    )


def _source(text: str, tokens: Sequence[Token]) -> str:
    return text[tokens[0].start : tokens[-1].end + 1] if tokens else ""


def _parsed(source: str) -> Any:
    if isinstance(tree := sqlglot.parse_one(source, POSTGRES), exp.Command):
        raise ValueError("sqlglot does not know this syntax.")
    return tree


def _table_name(source: str) -> str:
    return _written(sqlglot.parse_one(source, POSTGRES, into=exp.Table))


def _written(node: Any) -> str:
    """A column's or table's name as PostgreSQL prints it."""
    if isinstance(node, exp.Identifier):
        return node.sql(POSTGRES) if node.quoted else node.name.lower()
    parts = (
        [_written(part) for part in node.parts]
        if isinstance(node, exp.Table | exp.Column)
        else [_written(node.this)]
    )
    return ".".join(parts).removeprefix("public.")


def _keys(tree: Any) -> Iterator[tuple[list[str], str | None, list[str]]]:
    for node in tree.find_all(exp.PrimaryKey, exp.PrimaryKeyColumnConstraint, exp.Reference):
        owner = (
            node if isinstance(node, exp.PrimaryKey) else node.find_ancestor(exp.ForeignKey, exp.ColumnDef)
        )
        own = [
            _written(each)
            for each in ([owner.this] if isinstance(owner, exp.ColumnDef) else owner.expressions)
        ]
        if isinstance(node, exp.Reference):
            yield own, _written(node.this), [_written(each) for each in node.this.expressions]
        else:
            yield own, None, []
