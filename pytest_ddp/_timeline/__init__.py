"""What all ranks did in a test that failed: a few lines of its report, and a page.

`lanes` turns each rank's events into items, and `rows` joins the lanes and finds repeats.
`drawing` makes the table and the page, and `plugin` adds them to the report.
"""
