"""`explore=True`: running a test that has passed again, under other legal orders of its ranks.

`search` plans the orders, forces them and decides which are to blame, and `findings` words that.
`repeats` drives the runs, each in a sandbox. It serves `calls`, which repeats one call of
`ddp_group`, and `plugin`, which repeats a whole test.
"""
