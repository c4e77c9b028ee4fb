"""Summaries, flowcharts and HTML."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import ranvier as rv
from ranvier import nn


def test_the_summary_counts_as_pytorch_does_and_shared_layers_once():
    shared = nn.Dense(8)
    model = nn.Input("x") >> nn.Conv(8, 3) >> nn.BatchNorm() >> shared >> shared
    summary = (model >> nn.MultiHeadAttention(2)).summary(rv.Spec((2, 10, 3), rv.float32))
    peers = torch.nn.Sequential(
        torch.nn.Conv1d(3, 8, 3),
        torch.nn.BatchNorm1d(8),
        torch.nn.Linear(8, 8),
        torch.nn.MultiheadAttention(8, 2),
    )
    assert summary.params == sum(p.numel() for p in peers.parameters())
    assert [row.params for row in summary.rows] == [0, 80, 16, 72, 0, 288]
    assert (summary.buffers, summary.weight_bytes) == (16, 4 * (456 + 16))
    assert summary.activation_bytes == 4 * (2 * 10 * 3 + 5 * 2 * 8 * 8)
    assert "(2, 8, 8) float32" in str(summary) and "Parameters: 456" in summary


def test_the_flowchart_has_every_link():
    model = nn.GRU(2)(nn.Input("x"), mask=nn.Input("m"))
    assert model.to_mermaid().splitlines() == [
        "flowchart TD",
        '    n0(["x<br/>Input()"])',
        '    n1(["m<br/>Input()"])',
        '    n2["gru_0<br/>GRU(units=2)"]',
        "    n0 --> n2",
        '    n1 -. "mask" .-> n2',
    ]


def test_names_stay_text():
    name = '<b>"a"] --> `c` & \n[red]'
    model = nn.Input("x") >> nn.Dense(1, name=name)
    for shown in (model, model.summary(np.ones((1, 1)))):
        cells = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>").iter("td")
        assert name in [cell.text for cell in cells]
    chart = model.to_mermaid()
    assert len(chart.splitlines()) == 4 and chart.count('"') == 4 and chart.count("-->") == 1
    assert "<b>" not in chart and "`" not in chart
    assert "\x1b" not in repr(nn.Input("\x1b[2J"))
    with pytest.raises(rv.Error, match=r"extra: params/\\x1b"):
        model.init(np.ones((1, 1))).merge(params={"\x1b[2J": 1})


@pytest.mark.parametrize(
    ("name", "spelt"),
    [
        ("__init__", "#95;#95;init#95;#95;"),
        ("1. a", "1#46; a"),
        ("1) a", "#49;) a"),
        ("- a", "#45; a"),
        ("www.a", "www#46;a"),
        ("up_1.5e-3", "up_1.5e-3"),
    ],
)
def test_a_name_is_no_markdown_in_a_flowchart(name, spelt):
    assert f'"{spelt}<br/>' in nn.Input(name).to_mermaid()
