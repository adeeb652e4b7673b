"""Every box in one table.

`asking` fetches other probeds' `/status`, `reading` turns each into rows with `words`, and `table`
puts the rows in order.
"""
