from torchtd.experiments import classic_control, reproduce


def test_a_short_run_on_cart_pole(tmp_path, monkeypatch):
    small = {"SEEDS": 2, "BINS": 10, "TRANSITIONS": 20_000, "HIDDEN": (16, 16), "ALPHA": 3e-3}
    for name, value in (small | {"TASKS": {"CartPole": classic_control.TASKS["CartPole"]}}).items():
        monkeypatch.setattr(classic_control, name, value)
    table = reproduce("classic-control", tmp_path)["returns"]
    assert table[["agent", "published"]].values.tolist() == [["DQN", 488.69], ["PQN", 495.13]]
    assert (table["torchtd"] > 50).all(), table.to_string()  # random play gets 22
    assert (tmp_path / "returns.png").exists()
