# Tab completion for carl, in zsh. `carl completion --install` sets it up.
_carl() {
  local line paths typed="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" found=1
  local -a offers keys
  for line in ${(f)"$(${${(Q)words[1]}/#\~/$HOME} --complete "$typed" </dev/null 2>/dev/null)"}; do
    case $line in
      :paths) paths=1 ;;
      *=) keys+=($line) ;;
      *) offers+=("${line/$'\t'/:}") ;;
    esac
  done
  compset -P 1 '--[^=]#='
  _describe -V carl offers && found=0
  compadd -S '' -a keys && found=0
  if [[ -n $paths && ( -n $PREFIX || $found == 1 ) ]]; then
    compset -P 1 '[a-z_.]##='
    _files && found=0
  fi
  return found
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -i }
compdef _carl carl
