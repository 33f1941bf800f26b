"""A PostgreSQL server of the tests' own on loopback, and BIRD's student_club in it and in other engines."""

import contextlib
import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import duckdb
import psycopg
import pyarrow
import pytest

PASSWORD = "s3cret-p@ss"
IN_URL = "s3cret-p%40ss"


class Server:
    def __init__(self):
        found = [
            *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")),
            *filter(None, [shutil.which("initdb")]),
        ]
        if not found:
            pytest.skip("install PostgreSQL's server, as .ci/run does")
        self.programs, self.folder = Path(found[-1]).resolve().parent, Path(tempfile.mkdtemp())
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.run(
            "initdb",
            "-D",
            "data",
            "-U",
            "owner",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "-N",
        )
        self.start()

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        options = {"cwd": self.folder, "user": self.user, "env": os.environ | {"LC_ALL": "C"}}
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    def start(self):
        self.run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k '' -F")

    def stop(self):
        self.run("pg_ctl", "stop", "-D", "data", "-m", "fast")

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def url(self, database, user="owner"):
        return f"postgresql://{user}:{IN_URL}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return psycopg.connect(self.url(database), autocommit=True)

    def create(self, database, script):
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {database}")
        with self.connect(database) as connection:
            connection.execute(script)
        return self.url(database)

    def dump(self, database, *options):
        return self.run("pg_dump", *options, self.url(database))


CLUB = """
CREATE SCHEMA finance;
CREATE TABLE event (event_id text PRIMARY KEY, event_name text, event_date timestamp, type text, notes text,
    location text, status text);
CREATE TABLE major (major_id text PRIMARY KEY, major_name text, department text, college text);
CREATE TABLE zip_code (zip_code integer PRIMARY KEY, type text, city text, county text, state text,
    short_state text);
CREATE TABLE member (member_id text PRIMARY KEY, first_name text, last_name text, email text, "position" text,
    t_shirt_size text, phone text, zip integer REFERENCES zip_code (zip_code),
    link_to_major text REFERENCES major (major_id));
CREATE TABLE attendance (link_to_event text REFERENCES event (event_id),
    link_to_member text REFERENCES member (member_id), PRIMARY KEY (link_to_event, link_to_member));
CREATE TABLE finance.budget (budget_id text PRIMARY KEY, category text, spent numeric(8, 2),
    remaining numeric(8, 2), amount integer, event_status text, link_to_event text);
CREATE TABLE finance.expense (expense_id text PRIMARY KEY, expense_description text, expense_date date,
    cost numeric(8, 2), approved boolean, link_to_member text,
    link_to_budget text REFERENCES finance.budget (budget_id));
CREATE TABLE finance.income (income_id text PRIMARY KEY, date_received date, amount integer, source text,
    notes text, link_to_member text);
CREATE VIEW officer AS SELECT first_name, last_name AS surname FROM member WHERE "position" <> 'Member';
COMMENT ON TABLE finance.expense IS 'What members paid';
COMMENT ON COLUMN finance.expense.cost IS 'in dollars';
"""
_TABLES = "event major zip_code member attendance finance.budget finance.expense finance.income"

# Model-written, in what PostgreSQL and DuckDB share and SQLite lacks.
QUESTIONS = [
    (
        "Which events are meetings, by name?",
        "SELECT event_name FROM event WHERE event_name ILIKE '%meeting%'",
    ),
    ("What is the mean cost in whole dollars?", "SELECT avg(cost)::int FROM finance.expense"),
    (
        "What was spent by month?",
        "SELECT date_trunc('month', expense_date), sum(cost) FROM finance.expense GROUP BY 1",
    ),
    ("On which days are there events?", "SELECT DISTINCT event_date::date FROM event"),
    (
        "How many events fell in 2019?",
        "SELECT count(*) FILTER (WHERE extract(year FROM event_date) = 2019) FROM event",
    ),
    ("List the officers' surnames.", "SELECT array_agg(surname ORDER BY surname) FROM officer"),
    (
        "Each type's latest event?",
        "SELECT DISTINCT ON (type) type, event_date FROM event ORDER BY type, event_date DESC",
    ),
    (
        "Who paid for pizza?",
        "SELECT m.first_name FROM member AS m JOIN finance.expense AS e ON e.link_to_member = m.member_id "
        "WHERE e.expense_description ILIKE '%pizza%'",
    ),
    ("When is a week after each gift?", "SELECT date_received + INTERVAL '7 days' FROM finance.income"),
    (
        "What is Angela's mail domain?",
        "SELECT split_part(email, '@', 2) FROM member WHERE first_name ILIKE 'angela'",
    ),
]


def _club_rows(shared_data):
    path = shared_data / "bird/dev/dev_databases/student_club/student_club.sqlite"
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as source:
        for table in _TABLES.split():
            yield table, source.execute(f"SELECT * FROM {table.rpartition('.')[2]}").fetchall()


def club_in_postgres(server, shared_data):
    url = server.create("club", CLUB)
    with server.connect("club") as connection:
        for table, rows in _club_rows(shared_data):
            with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
    return url


def club_in_duckdb(path, shared_data):
    with duckdb.connect(path) as connection:
        connection.execute(CLUB)
        for table, rows in _club_rows(shared_data):
            columns = {str(place): cells for place, cells in enumerate(zip(*rows, strict=True))}
            connection.from_arrow(pyarrow.table(columns)).insert_into(table)
    return str(path)
