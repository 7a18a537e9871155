#!/bin/sh
# Starts ViZDoom's engine in a temporary directory, with a watchdog that cleans up when the owner exits.
# The owner holds the write end of the pipe $POCKETDQN_PIPE; when that closes, `read` returns.
cd "$POCKETDQN_TEMP_DIR" || exit
for argument; do
  [ "$previous" = +viz_instance_id ] && instance=$argument
  previous=$argument
done
(
  trap '' HUP INT TERM
  read -r _ <"/dev/fd/$POCKETDQN_PIPE"
  kill -9 $$
  rm -rf "$POCKETDQN_TEMP_DIR" /dev/shm/ViZDoom*"${instance:?}"
) >/dev/null 2>&1 &
exec "$POCKETDQN_ENGINE" "$@" >/dev/null 2>&1
