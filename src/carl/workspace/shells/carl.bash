# Tab completion for carl, in bash. `carl completion --install` sets it up.
_carl() {
  local line paths= IFS=$'\n'
  COMPREPLY=()
  while read -r line; do
    case $line in
      :paths) paths=1 ;;
      *) COMPREPLY+=("${line%%$'\t'*}") ;;
    esac
  done < <("${1/#\~/$HOME}" --complete "${COMP_LINE:0:COMP_POINT}" </dev/null 2>/dev/null)
  # With no reply, `-o default` completes paths. The bash of macOS has no compopt.
  if [ -z "$paths" ]; then
    compopt +o default 2>/dev/null
  elif [ -n "$2" ] && [ ${#COMPREPLY[@]} -gt 0 ]; then
    compopt -o filenames 2>/dev/null
    while read -r line; do COMPREPLY+=("$line"); done < <(compgen -f -- "$2")
  fi
  case ${COMPREPLY[0]-} in *=) compopt -o nospace 2>/dev/null ;; esac
  return 0
}
complete -o default -F _carl carl
