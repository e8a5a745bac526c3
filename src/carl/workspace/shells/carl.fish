# Tab completion for carl, in fish. `carl completion --install` sets it up.
function __carl_offers
    set -l program (string replace -r '^~' $HOME -- (commandline -opc)[1])
    set -l word (commandline -ct)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    set -l lines (command $program --complete (commandline -cp | string collect) </dev/null 2>/dev/null)
    set -l offers (string match -v -- :paths $lines)
    for offer in $offers
        printf '%s%s\n' "$flag" $offer
    end
    if contains -- :paths $lines; and test -n "$word" -o -z "$offers"
        # Fish completes paths for a command that it doesn't know.
        complete -C "__carl_paths $word"
    end
end
complete -c carl -e
complete -c carl -f -k -a '(__carl_offers)'
