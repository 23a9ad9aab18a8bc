//! The `twinfer` command.

fn main() -> std::process::ExitCode {
    twinfer::App::new().run()
}
