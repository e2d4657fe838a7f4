use typetorch::prelude::*;

fn main() {
    let _ = matches!(Mode::Eval, Mode::Train);
}
