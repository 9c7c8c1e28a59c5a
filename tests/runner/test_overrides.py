from tokattn.report import files


def test_three_question_marks_are_text_and_not_a_missing_value(run, monkeypatch):
    monkeypatch.setattr(files, "write", lambda *arguments: None)
    assert run("bpe", "text=???", "vocab_size=257").table["sample"][0] == ["?", "?", "?"]
