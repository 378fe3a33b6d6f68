from polytag.tagger.doctor.tuning import Setting, fastest

START = Setting("float32", False, 32)


def test_each_change_is_kept_if_it_pays():
    def rate(setting):
        if setting.batch_size > 128:
            return 0
        return (
            setting.batch_size * (2 if setting.precision == "bfloat16" else 1) * (1 + setting.xla)
        )

    assert fastest(START, ["bfloat16"], True, rate) == (Setting("bfloat16", True, 128), 512)
    assert fastest(START, [], False, rate) == (Setting("float32", False, 128), 128)


def test_a_gain_within_the_noise_changes_nothing():
    assert fastest(START, ["bfloat16"], True, lambda s: 100 if s == START else 104) == (START, 100)


def test_the_batch_shrinks_until_it_fits():
    assert fastest(START, [], False, lambda s: 10 * (s.batch_size <= 8))[0].batch_size == 8
    assert fastest(START, [], False, lambda _: 0)[1] == 0
