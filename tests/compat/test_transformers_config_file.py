from transformers import AutoConfig

from lightning_safety.compat.transformers_config_file import allowing_byte_order_mark


def test_transformers_reads_its_config_through_our_reader(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 7}', encoding="utf-8-sig")
    with allowing_byte_order_mark():
        assert AutoConfig.from_pretrained(tmp_path).vocab_size == 7
