"""Other ways to write a gold query, which mean the same and are easier for a small model to learn."""

from collections import Counter
from collections.abc import Mapping

from jaxft.sql.constraint.scopes import FromItem, Outline, Reference, Scope, spliced
from jaxft.sql.engines.dialect import Dialect
from jaxft.sql.engines.schema import name_parts
from jaxft.tasks.bird.prompt import literal

_KEYWORDS = {
    *("select", "distinct", "as", "from", "join", "left", "right", "full", "outer", "cross", "on", "using"),
    *("where", "group by", "having", "order by", "asc", "desc", "limit", "offset", "with", "union", "all"),
    *("intersect", "except", "and", "or", "not", "in", "like", "between", "is", "null", "exists", "cast"),
    *("case", "when", "then", "else", "end", "over", "partition by"),
}


def without_aliases(outline: Outline) -> str:
    """The query with tables' names for their aliases, wherever the name is sure to mean the same."""
    sql = outline.sql
    edits = []
    sources = [each for scope in outline.scopes for each in scope.sources]
    uses = Counter(name.text for each in sources for name in {each.table, each.alias} if name)
    for source in sources:
        table = source.table
        alias = source.alias
        if (
            source.is_stored
            and table
            and alias
            and alias.start >= table.end
            and uses[table.text] == uses[alias.text] == 1
        ):
            qualifiers = [each.qualifier for scope in outline.scopes for each in scope.references]
            name = sql[table.start : table.end]
            edits += [(each.start, each.end, name) for each in qualifiers if each and each.text == alias.text]
            edits.append((table.end, alias.end, ""))
    return spliced(sql, edits)


def respelled(outline: Outline, tables: Mapping[str, str], dialect: Dialect) -> str:
    """The query on one line, with keywords in capitals and names as the prompt spells them.

    `tables` has each table's spelling, by its `name_key`. A query with a comment keeps its own spelling.
    """
    import sqlglot  # Here, so that `jaxft score` starts quickly.

    sql = outline.sql
    try:
        tokens = sqlglot.tokenize(sql, dialect.sqlglot_name)
    except sqlglot.errors.SqlglotError:
        return sql
    if any(token.comments for token in tokens):
        return sql
    names = _names(outline, tables)
    functions = {name.start for name in outline.functions}
    function_ends = {name.end for name in outline.functions}
    pieces: list[str] = []
    end = 0
    for token in tokens:
        text = sql[token.start : token.end + 1]
        if token.start in names:
            text = _in_the_spelling_of(names[token.start], text, dialect)
        elif token.start in functions and text.isidentifier() and text.isascii():
            text = text.upper()
        elif text.lower() in ("inner", ";"):
            continue
        else:
            text = _other_token(text, outline, dialect)
        is_call = text == "(" and (pieces[-1:] == ["CAST"] or end in function_ends)
        if pieces and not is_call and _is_apart(pieces[-1], text, was_apart=token.start > end):
            pieces.append(" ")
        pieces.append(text)
        end = token.end + 1
    return "".join(pieces)


def _names(outline: Outline, tables: Mapping[str, str]) -> dict[int, str]:
    """The spelling of each name that is known, by where it starts in the query."""
    names = {}
    for scope in outline.scopes:
        for item in scope.sources:
            if item.alias:
                names[item.alias.start] = outline.sql[item.alias.start : item.alias.end]
            if item.table and item.is_stored:
                names[item.table.start] = tables[item.table.text]
    for scope in outline.scopes:
        for reference in scope.references:
            source = _source_of(reference, scope)
            if source and source.columns:
                names[reference.column.start] = source.columns[reference.column.text]
            if source and source.alias and source.alias.start in names and reference.qualifier:
                names[reference.qualifier.start] = names[source.alias.start]
    return names


def _source_of(reference: Reference, own: Scope) -> FromItem | None:
    """The table or subquery that has the column, if it is known."""
    qualifier = reference.qualifier
    scope: Scope | None = own
    while scope:
        for source in scope.sources:
            is_named = not qualifier or (source.alias and source.alias.text == qualifier.text)
            if is_named and reference.column.text in (source.columns or ()):
                return source
        scope = scope.outer
    return None


def _in_the_spelling_of(wanted: str, text: str, dialect: Dialect) -> str:
    """`wanted`, if it is sure to be the same name as `text`. Outside SQLite, quotes make case count."""
    if dialect.reads_double_quotes_as_text:
        bare = [".".join(name_parts(each.strip("[]"))) for each in (wanted, text)]
    else:
        bare = [wanted, text] if wanted.isidentifier() else ["", text]
    # Databases fold only ASCII letters, as bytes do.
    return wanted if bare[0].encode().lower() == bare[1].encode().lower() else text


def _other_token(text: str, outline: Outline, dialect: Dialect) -> str:
    if (words := " ".join(text.lower().split())) in _KEYWORDS:
        return words.upper()
    if text.startswith('"') and dialect.reads_double_quotes_as_text:
        return _name_or_string(text, outline, dialect)
    return "!=" if text == "<>" else text


def _name_or_string(quoted: str, outline: Outline, dialect: Dialect) -> str:
    """SQLite takes a text in double quotes for a string, unless something in the query has that name."""
    text = quoted[1:-1].replace('""', '"')
    sources = [source for scope in outline.scopes for source in scope.sources]
    others = {*outline.common_tables, *dialect.implicit_columns}
    others |= {name.text for source in sources for name in (source.table, source.alias) if name}
    others |= {alias for scope in outline.scopes for alias in scope.aliases}
    if text.lower() in others or any(source.columns is None for source in sources):
        return quoted
    columns = {key: name for source in sources for key, name in (source.columns or {}).items()}
    if text.lower() in columns:
        return (
            quoted if len(outline.scopes) > 1 else _in_the_spelling_of(columns[text.lower()], quoted, dialect)
        )
    return literal(text)


def _is_apart(before: str, after: str, *, was_apart: bool) -> bool:
    if before == "(" or after in (",", ")"):
        return False
    return was_apart or before == ","
