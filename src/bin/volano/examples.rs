//! What `--help` ends with.

pub const VOLANO: &str = "\
Examples:
  volano run HuggingFaceTB/SmolLM2-135M-Instruct \"What is the capital of France?\"
  volano serve HuggingFaceTB/SmolLM2-135M-Instruct
  volano help run";

pub const RUN: &str = "\
Examples:
  volano run org/repo                                    Chat with a model from the hub
  volano run org/repo:Q8_0 \"Name three rivers\"           Ask one of a repository's GGUF files
  volano run model.gguf < question.txt > answer.txt      Answer a file
  volano run model.gguf --image map.png \"Where is it?\"   Ask about an image";

pub const SERVE: &str = "\
Examples:
  volano serve org/repo                                  Then open http://127.0.0.1:8000
  volano serve org/repo --host 0.0.0.0 --api-key KEY     Serve other machines
  volano serve org/repo --device cuda:1 --port 8001      Add a server on a second GPU";

pub const BENCH: &str = "\
--prompt, --generate, --depth and --batch take lists, and every combination is timed.

Examples:
  volano bench model.gguf --prompt 0 --generate 128      Time decode alone
  volano bench model.gguf --batch 1,8,64 --json          Time several sizes of batch
  volano bench config.json --random-weights q4_k         Time a model without its weights";

pub const INSPECT: &str = "\
Examples:
  volano inspect model.gguf --memory 8GiB                See what fits in a budget
  volano inspect config.json --random-weights q4_k       Plan before downloading";

pub const COMPLETIONS: &str = "\
Examples:
  source <(volano completions bash)                      In ~/.bashrc
  source <(volano completions zsh)                       In ~/.zshrc, after compinit
  volano completions fish | source                       In ~/.config/fish/config.fish";
