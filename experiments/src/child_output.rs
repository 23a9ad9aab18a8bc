//! The answers of this program, where it has been started again as a child.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use crate::progress;

/// What follows `mark` on each line that a child process prints. Whatever else it prints goes to stderr.
pub(crate) fn read_answers(
    stdout: impl Read + Send + 'static,
    mark: &'static str,
) -> Receiver<String> {
    let (sender, answers) = mpsc::channel();
    thread::spawn(move || {
        for line in BufReader::new(stdout).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line);
            let (printed, answer) = line.split_once(mark).unwrap_or((&line, ""));
            if !printed.is_empty() {
                progress::notice(printed);
            }
            if !answer.is_empty() {
                let _ = sender.send(answer.to_owned());
            }
        }
    });
    answers
}
