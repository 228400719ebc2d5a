//! The one place that writes to standard error.

use std::{
    fmt::Display,
    io::{Write, stderr},
};

/// Prints `message` as one line, without passwords. Nothing depends on somebody reading it.
pub(crate) fn say(message: impl Display) {
    let mut line = String::from("fenced-lock: ");
    for character in without_passwords(message.to_string()).chars() {
        if character == '\n' {
            // Not escaped, so that the SQL in an error can be pasted.
            line.push(' ');
        } else if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.push('\n');
    let _ = stderr().write_all(line.as_bytes());
}

/// No message quotes a database's URL, but one given in the wrong place is quoted as a name, a path
/// or an unknown flag. It may be malformed too, so this hides too much rather than too little.
fn without_passwords(mut text: String) -> String {
    if let Some((before, _)) = text.split_once("password=") {
        text = format!("{before}password=***");
    }
    if let Some((scheme, rest)) = text.split_once("://")
        && let Some((_login, host)) = rest.rsplit_once('@')
    {
        text = format!("{scheme}://***@{host}");
    }
    text
}
