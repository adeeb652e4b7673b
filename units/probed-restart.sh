# Runs as root. Reads "METHOD UNIT MODE", and passes it on to systemd only if it is listed here.
# systemd rejects the modes `isolate` and `triggering` for these methods: they only ask.
export LC_ALL=C PATH=/usr/bin:/bin

# Real names, not aliases. A template is 'llama@'?*'.service'.
may_restart() { case $1 in llama.service) ;; *) false ;; esac; }
may_start() { case $1 in rescue.service) ;; *) false ;; esac; }

read -r method unit mode <<END
$(head -c 400)
END

listed() {
    case $unit in "" | *[!A-Za-z0-9:_.@\\-]*) return 1 ;; esac
    case "$method $mode" in
    "TryRestartUnit fail" | "RestartUnit fail" | "ResetFailedUnit ") may_restart "$unit" ;;
    "TryRestartUnit isolate" | "RestartUnit isolate") may_restart "$unit" ;;
    "StartUnit fail" | "StartUnit triggering") may_start "$unit" ;;
    *) false ;;
    esac
}

if ! listed; then
    echo "Error org.freedesktop.DBus.Error.InteractiveAuthorizationRequired: not listed"
    exit
fi
[ "$mode" != fail ] || printf '%s %s\n' "$method" "$unit" >&2
answer=$(dbus-send --system --print-reply=literal --dest=org.freedesktop.systemd1 \
    /org/freedesktop/systemd1 "org.freedesktop.systemd1.Manager.$method" \
    "string:$unit" ${mode:+"string:$mode"} 2>&1) && answer="done $answer"
printf '%s\n' "$answer"
