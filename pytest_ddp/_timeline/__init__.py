"""What all ranks did in a test that failed: a few lines of its report, and a page.

`lanes` turns each rank's events into items, `rows` joins the lanes and `folding` finds repeats.
`text` and `page` draw the result, and `plugin` adds it to the report.
"""
