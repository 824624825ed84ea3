"""The pages of an audit and of two clusters, in a browser."""

from pathlib import Path

import made_up_site

HOSTILE = "<img src=x onerror=alert(1)>%{y}[red]"


def test_an_audit_page_leads_with_the_answer_and_keeps_names_as_text(elastic, write, opened):
    log = write("jobs.txt", made_up_site.export(150).replace("genomics", HOSTILE))
    today = write("a.toml", made_up_site.cluster_file().replace("genomics", HOSTILE))
    said = elastic("audit", log, "--cluster", today, "--report", "a.html", "--workers", 1).out
    page = opened("a.html", viewport={"width": 390, "height": 700})
    assert page.locator(".answer p").all_inner_texts() == said.partition("\n\n")[0].splitlines()
    assert f"at a limit: 8 GPUs for account {HOSTILE}" in said
    assert f"where name='{HOSTILE}' cluster=" in page.locator("pre").first.inner_text()
    assert "Mar" in " ".join(page.locator(".chart .xtick").all_text_contents())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    proposed = write("b.toml", Path(today).read_text().replace("max_gpus = 8", "max_gpus = 16"))
    clusters = "--cluster", today, "--cluster", proposed
    elastic("compare", log, *clusters, "--report", "b.html", "--workers", 1)
    assert f"Who gains: account {HOSTILE}" in opened("b.html").locator(".more").inner_text()
