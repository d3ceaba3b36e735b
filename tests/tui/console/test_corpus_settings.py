from support.console import console


async def test_a_corpus_brings_a_row_for_its_field(workdir):
    async with console() as driven:
        form = driven.view.settings
        form.change({"corpus": "log.jsonl"})
        await driven.shows("by the usual names")
        form.change({"corpus_field": {"user": "q", "assistant": "a"}})
        await driven.shows("user=q,assistant=a")
