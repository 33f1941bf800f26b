"""Files that are not Unicode. The sentences are model-written."""

import pytest
from saved_files import read, table_text, turns

from jaxft.errors import UserError

SAYS = {
    "gbk": ("今天的天气怎么样？", "今天是晴天，下午可能有小雨。"),  # noqa: RUF001
    "cp932": ("今日の天気はどうですか。", "今日は晴れで、午後は雨が降るかもしれません。"),
    "cp949": ("오늘 날씨는 어떻습니까?", "오늘은 맑고 오후에는 비가 올 수 있습니다."),
    "cp1251": ("Какая сегодня погода?", "Сегодня солнечно, после обеда возможен дождь."),
    "cp1250": ("Jaká je dnes předpověď počasí?", "Dnes je slunečno, odpoledne může pršet, večer se ochladí."),
    "mac-roman": (
        "Quel temps fait-il à Genève cet été ?",
        "Très ensoleillé, après une journée déjà fraîche.",
    ),
    "cp1252": ("Quel temps fait-il à Genève cet été ?", "Très ensoleillé, après une journée déjà fraîche."),
}


def saved(path, prompt, answer, encoding, before=0):
    records = [{"prompt": "Plain? " * 200, "completion": "Yes."}] * before + [
        {"prompt": prompt, "completion": answer}
    ]
    path.write_bytes(table_text(records).encode(encoding))
    return path


@pytest.mark.parametrize("encoding", SAYS)
@pytest.mark.parametrize("before", [0, 300])
def test_the_guess_is_right_and_is_shown_with_a_line(tmp_path, encoding, before):
    prompt, answer = SAYS[encoding]
    examples, notes = read(saved(tmp_path / "a.csv", prompt, answer, encoding, before))
    assert [turn["content"] for turn in examples[-1].messages] == [prompt, answer]
    (note,) = notes
    assert f"was read as {encoding.replace('gbk', 'gb18030')}" in note
    assert f"a.csv, line {before + 2} has '{prompt}" in note


@pytest.mark.parametrize(
    "word", ["café", "Größe", "niño", "São", "£5", "€", "“so”", "naïve", "Øre", "20 °C", "½"]
)
def test_a_single_western_letter_is_read_as_western(tmp_path, word):
    assert turns(saved(tmp_path / "a.csv", "Which?", word, "cp1252"))[0][1][1] == word


@pytest.mark.parametrize(
    "words",
    ["£5 × 3", "µg/m³", "Is è ok", "½ ¼ ¾ ± ° ©", "Perché è così? Più o meno là."],  # noqa: RUF001
)
def test_western_signs_stay_western_also_as_a_stray_line_in_utf_8(tmp_path, words):
    assert turns(saved(tmp_path / "a.csv", "Which?", words, "cp1252"))[0][1][1] == words
    lines = "prompt,completion\n" + "Où est le café?,Là-bas\n" * 20
    (tmp_path / "a.csv").write_bytes(lines.encode() + f"à è ì ò ù,{words}\n".encode("cp1252"))
    assert [answer for _, (_, answer) in turns(tmp_path / "a.csv")] == ["Là-bas"] * 20 + [words]


def test_the_key_overrules_the_guess_but_not_unicode(tmp_path):
    for encoding in ("cp1253", "utf-8", "utf-16"):
        examples, notes = read(saved(tmp_path / "a.csv", "Which?", "λέξη", encoding), encoding="cp1253")
        assert examples[0].messages[1]["content"] == "λέξη" and not notes
    with pytest.raises(UserError, match="encoding=greeek"):
        read(tmp_path / "a.csv", encoding="greeek")
