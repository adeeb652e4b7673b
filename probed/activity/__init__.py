"""Who is using a server, and how long its silence is excused. No I/O and no clock.

Callers collect samples, and the functions here say what the samples show.

    samples         the signals of work at one moment, and whether they moved between two
    calls           whether other clients' unstreamed calls complete
    signs           busy or hung: what samples say about a probe that got no answer
    deadlines       how long each kind of sign excuses a silence
    usage           which users' turns a restart would interrupt
    skipping        when a probe must wait, because it would disturb the server's users
    proxied         the requests that the proxy has reported
    runaways        whether the proxy keeps ending replies that have no end
    rescues         what the spare has answered, and the cut streams that were finished
    proxy_protocol  the messages between the proxy and the daemon
"""
