import json

import pytest

from vidground.pipeline.annotations.json_stream import encode_query_id, iter_json_values
from vidground.pipeline.errors import InputError


def test_documents_are_yielded_with_their_first_line_number():
    assert list(iter_json_values('\n[1,\n2]\n\n{"a": 0.5}\n')) == [(2, [1, 2]), (5, {"a": 0.5})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}\n{", "line 2, column 2: invalid JSON"),
        ('{}\n{"a": 1, "a": 2}', "line 2 .* key 'a' twice"),
        ("[" * 1_000_000, "cannot be used"),
        ("1" * 5000, "cannot be used"),
    ],
    ids=["syntax", "duplicate key", "recursion", "integer length"],
)
def test_invalid_json_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        list(iter_json_values(text))


def test_integral_float_id_is_read_as_an_integer():
    [(_, record)] = iter_json_values('{"qid": 12.0}')
    assert str(record["qid"]) == "12"


@pytest.mark.parametrize("query_id", ["0", "12", "9" * 15])
def test_canonical_integer_id_is_encoded_as_an_integer(query_id):
    assert json.dumps(encode_query_id(query_id)) == query_id


@pytest.mark.parametrize("query_id", ["", "007", "-1", "1.0", "a1", "\u0663", "1\n", "9" * 16])
def test_other_ids_stay_strings(query_id):
    assert encode_query_id(query_id) == query_id
