"""The columns that a question mentions, and the joins that reach them."""

import json
import sqlite3

import pytest
from bird_folders import make_database

from jaxft.sql.engines import dialect_of, open_engine
from jaxft.sql.mentions import MentionFinder, Mentions
from jaxft.sql.values import Match

AIRLINE = """
CREATE TABLE airport (id INTEGER PRIMARY KEY, name, "Home Town", a);
CREATE TABLE flight (
    day, number, origin REFERENCES airport, destination REFERENCES airport, SeatCount,
    PRIMARY KEY (day, number)
);
CREATE TABLE "order" (
    day, number, guest_id REFERENCES guest, price, FOREIGN KEY (day, number) REFERENCES flight
);
CREATE TABLE guest (id INTEGER PRIMARY KEY, name, firstname, height_cm);
CREATE TABLE weather (rainfall);
"""
TO_ORDER = "guest JOIN `order` ON guest.id = `order`.guest_id"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return make_database(tmp_path_factory.mktemp("airline") / "airline.sqlite", AIRLINE)


def finder(database):
    return MentionFinder(open_engine(database).schema(0), dialect_of(database))


@pytest.mark.parametrize(
    ("question", "evidence", "columns", "tables"),
    [
        ("Is there a problem?", "", [], ""),
        ("How many airports are there?", "", [], "airport"),
        ("List the guests' names and first names.", "", ["guest.name", "guest.firstname"], "guest"),
        ("What is the guests' height?", "", ["guest.height_cm"], "guest"),
        ("Give the count of seats.", "", ["flight.SeatCount"], "flight"),
        ("Give the first name and the price.", "", ["guest.firstname", "`order`.price"], TO_ORDER),
        ("Is a first name 'price'?", "", ["guest.firstname"], "guest"),
        ("Whose price is highest?", "price refers to height_cm", ["guest.height_cm"], "guest"),
        (
            "Give the home towns and rainfall.",
            "",
            ["airport.`Home Town`", "weather.rainfall"],
            "airport, weather",
        ),
        (
            "Give the home town of each destination.",
            "",
            ["airport.`Home Town`", "flight.destination"],
            "airport JOIN flight ON airport.id = flight.destination",
        ),
        (
            "Give each first name and seat count.",
            "",
            ["guest.firstname", "flight.SeatCount"],
            "flight JOIN `order` ON flight.day = `order`.day AND flight.number = `order`.number "
            "JOIN guest ON `order`.guest_id = guest.id",
        ),
    ],
)
def test_a_question_gets_its_columns_and_the_joins_between_them(
    database, question, evidence, columns, tables
):
    assert finder(database).find(question, evidence, [], 8) == Mentions(columns, tables)


def test_a_matched_value_brings_its_table_and_its_words_are_no_names(database):
    found = finder(database).find(
        "What price did Ann Flight pay?", "", [Match("guest", "name", "Ann Flight")], 8
    )
    assert found == Mentions(["`order`.price"], "guest JOIN `order` ON guest.id = `order`.guest_id")


def test_no_more_are_listed_than_asked_for(database):
    found = finder(database).find("Give the first name, height, price and rainfall.", "", [], 1)
    assert found == Mentions(["guest.firstname"], "guest")


def test_only_the_start_of_a_huge_question_or_evidence_is_read(database):
    padding = " x refers to y;" * 10_000
    found = finder(database).find(f"Rainfall?{padding} price", f"{padding} height", [], 8)
    assert found == Mentions(["weather.rainfall"], "weather")


def test_on_birds_questions_what_is_listed_is_a_query_that_compiles(shared_data):
    folder = shared_data / "bird/train"
    questions = json.loads((folder / "train.json").read_text())
    listed = 0
    for name in {each["db_id"] for each in questions}:
        database = folder / "train_databases" / name / f"{name}.sqlite"
        connection = sqlite3.connect(f"{database.as_uri()}?mode=ro&immutable=1", uri=True)
        find = finder(database).find
        for each in (each for each in questions if each["db_id"] == name):
            columns, tables = find(each["question"], each["evidence"], [], 8)
            if columns:
                connection.execute(f"EXPLAIN SELECT {', '.join(columns)} FROM {tables}")
                listed += 1
        connection.close()
    assert listed > 0.9 * len(questions)
