//! Keeps bytes from the network, and names from other users, from steering a terminal.

use std::fmt::Write as _;
use std::io;

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// `name` on one line, with its control characters spelled out.
pub fn printable(name: &str) -> String {
    escape(name.as_bytes(), &[])
}

/// `payload` with invalid UTF-8 and all control characters but tab and newline spelled out.
pub fn printable_payload(payload: &[u8]) -> String {
    escape(payload, &['\t', '\n'])
}

fn escape(bytes: &[u8], kept: &[char]) -> String {
    fn push_hex(text: &mut String, bytes: &[u8]) {
        for byte in bytes {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }

    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() && !kept.contains(&character) {
                push_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        push_hex(&mut text, chunk.invalid());
    }
    text
}

/// `value` as one line of JSON that holds no control character.
pub fn json(value: &impl Serialize) -> String {
    let mut line = Vec::new();
    value
        .serialize(&mut Serializer::with_formatter(&mut line, EscapeControls))
        .expect("our output types have string keys, and a Vec takes any write");
    String::from_utf8(line).expect("JSON is UTF-8")
}

/// JSON lets DEL and the C1 controls pass, and terminals obey some of them.
struct EscapeControls;

impl Formatter for EscapeControls {
    fn write_string_fragment<W>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()>
    where
        W: io::Write + ?Sized,
    {
        let mut written = 0;
        for (at, control) in fragment.char_indices().filter(|(_, c)| c.is_control()) {
            let plain = &fragment[written..at];
            write!(writer, "{plain}\\u{:04x}", u32::from(control))?;
            written = at + control.len_utf8();
        }
        writer.write_all(&fragment.as_bytes()[written..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payload_keeps_its_text_and_spells_out_the_rest() {
        assert_eq!(
            printable_payload(b"caf\xc3\xa9\t\x1b[2J\r\xff\xc2\x9b\n"),
            "café\t\\x1b[2J\\x0d\\xff\\xc2\\x9b\n"
        );
    }

    #[test]
    fn name_cannot_break_a_line_or_a_column() {
        assert_eq!(printable("a\tb\nc"), "a\\x09b\\x0ac");
    }

    #[test]
    fn json_escapes_every_control_character_and_reads_back_the_same() {
        let original = "é\x1b\x7fa\u{9b}z";
        let line = json(&original);
        assert_eq!(line, r#""é\u001b\u007fa\u009bz""#);
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), original);
    }
}
