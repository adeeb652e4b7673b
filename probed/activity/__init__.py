"""Who is using a server, and how long its silence is excused. No I/O and no clock."""
