//! A custom tool's Lark grammar as one regular expression.
//!
//! Most models write a tool's input inside a JSON string, where llguidance can apply a regular
//! expression, but not a grammar. So one whose rules contain themselves cannot be enforced.

use std::{collections::HashMap, fmt::Write};

const MAX_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 64;

/// Lark's terminals for `%import common`.
const COMMON: [(&str, &str); 17] = [
    ("CNAME", "[_A-Za-z][_A-Za-z0-9]*"),
    ("CR", r"\r"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("DIGIT", "[0-9]"),
    ("ESCAPED_STRING", r#""([^"\\\n]|\\.)*""#),
    ("HEXDIGIT", "[0-9A-Fa-f]"),
    ("INT", "[0-9]+"),
    ("LCASE_LETTER", "[a-z]"),
    ("LETTER", "[A-Za-z]"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
    ("NUMBER", r"([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("UCASE_LETTER", "[A-Z]"),
    ("WORD", "[A-Za-z]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
];

/// What matches the sentences of `grammar`, unless it is recursive, too large or not understood.
pub fn regex(grammar: &str) -> Option<String> {
    let mut lines: Vec<Vec<Piece<'_>>> = Vec::new();
    for line in (grammar.len() <= MAX_BYTES).then_some(grammar)?.lines() {
        match (pieces(line)?, lines.last_mut()) {
            (pieces, _) if pieces.is_empty() => {}
            (pieces, Some(last)) if pieces[0] == Piece::Syntax("|".into()) => last.extend(pieces),
            (pieces, _) => lines.push(pieces),
        }
    }
    let (mut definitions, mut ignored) = (HashMap::new(), Vec::new());
    for line in &lines {
        match &line[..] {
            [Piece::Name("%import"), ..] => {}
            [Piece::Name("%ignore"), body @ ..] => ignored.push(body),
            [Piece::Name(name), Piece::Colon, body @ ..] => drop(definitions.insert(*name, body)),
            _ => return None,
        }
    }
    let mut writer = Writer { definitions, gap: String::new(), regex: String::new() };
    for body in ignored {
        writer.body(body, false, 0)?;
        writer.regex.push('|');
    }
    if writer.regex.pop().is_some() {
        writer.gap = format!("(?:{})*", std::mem::take(&mut writer.regex));
    }
    writer.body(&[Piece::Name("start")], true, 0)?;
    Some(writer.regex + &writer.gap)
}

#[derive(PartialEq)]
enum Piece<'a> {
    Name(&'a str),
    Colon,
    /// A literal, a range or a regular expression, as the last.
    Terminal(String),
    /// A bracket, a bar or a quantifier, as a regular expression has it.
    Syntax(String),
}

fn pieces(line: &str) -> Option<Vec<Piece<'_>>> {
    let is_word = |c: char| c.is_alphanumeric() || "_%.".contains(c);
    // These say only what becomes of a rule in a parse tree, as aliases do.
    let (mut rest, mut pieces) = (line.trim_start_matches([' ', '\t', '?', '!']), Vec::new());
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '#' => break,
            '/' if rest.starts_with("//") => break,
            '-' if rest.starts_with("->") => {
                rest = rest[2..].trim_start().trim_start_matches(is_word).trim_start();
                continue;
            }
            '"' | '/' => {
                let (terminal, after) = terminal(rest)?;
                pieces.push(Piece::Terminal(terminal));
                rest.len() - after.len()
            }
            '{' | '~' => {
                let after =
                    rest[1..].trim_start_matches(|c| matches!(c, '0'..='9' | ',' | '.' | ' '));
                let counts = rest[1..rest.len() - after.len()].replace("..", ",").replace(' ', "");
                pieces.push(Piece::Syntax(format!(
                    "{{{}}}",
                    Some(counts).filter(|c| !c.is_empty())?
                )));
                rest.len() - after.len() + usize::from(after.starts_with('}'))
            }
            _ if is_word(first) => {
                let word = rest.split(|c| !is_word(c)).next()?;
                // What follows a dot is a priority.
                pieces.push(Piece::Name(word.split('.').next()?));
                word.len()
            }
            _ => {
                pieces.push(match first {
                    ':' | ',' => Piece::Colon,
                    '(' | '[' => Piece::Syntax("(?:".into()),
                    ']' => Piece::Syntax(")?".into()),
                    ')' | '|' | '?' | '*' | '+' => Piece::Syntax(first.into()),
                    _ => return None,
                });
                1
            }
        };
        rest = rest[length..].trim_start();
    }
    Some(pieces)
}

/// The terminal that `text` starts with, and what follows it.
fn terminal(text: &str) -> Option<(String, &str)> {
    let (mut regex, mut rest) = delimited(text)?;
    if let Some(last) = rest.trim_start().strip_prefix("..") {
        let (last, after) = delimited(last.trim_start())?;
        (regex, rest) = (format!("[{regex}-{last}]"), after);
    }
    let after = rest.trim_start_matches(['i', 'm', 's', 'u', 'x']);
    Some((format!("(?{}:{regex})", &rest[..rest.len() - after.len()]), after))
}

fn delimited(text: &str) -> Option<(String, &str)> {
    let delimiter = text.chars().next().filter(|c| matches!(c, '"' | '/'))?;
    let mut is_escaped = false;
    let closes = |c| {
        let was_escaped = is_escaped;
        is_escaped = c == '\\' && !was_escaped;
        c == delimiter && !was_escaped
    };
    let (inside, rest) = text[1..].split_once(closes)?;
    if delimiter == '/' {
        return Some((inside.to_owned(), rest));
    }
    let mut regex = String::new();
    for c in serde_json::from_str::<String>(&text[..inside.len() + 2]).ok()?.chars() {
        match c.is_ascii() && !c.is_ascii_alphanumeric() {
            true => write!(regex, r"\x{:02x}", u32::from(c)).ok()?,
            false => regex.push(c),
        }
    }
    Some((regex, rest))
}

struct Writer<'a> {
    definitions: HashMap<&'a str, &'a [Piece<'a>]>,
    /// What may come before each terminal of a rule.
    gap: String,
    regex: String,
}

impl Writer<'_> {
    fn body(&mut self, body: &[Piece<'_>], is_rule: bool, depth: usize) -> Option<()> {
        for piece in body {
            (depth < MAX_DEPTH && self.regex.len() < MAX_BYTES).then_some(())?;
            if let Piece::Syntax(syntax) = piece {
                self.regex.push_str(syntax);
                continue;
            }
            let names_rule =
                matches!(piece, Piece::Name(name) if name.contains(char::is_lowercase));
            self.regex.extend(["(?:", if is_rule && !names_rule { &self.gap } else { "" }, "(?:"]);
            match piece {
                Piece::Terminal(regex) => self.regex.push_str(regex),
                Piece::Name(name) => match self.definitions.get(name) {
                    Some(&body) => self.body(body, names_rule, depth + 1)?,
                    None => self.regex.push_str(COMMON.iter().find(|(own, _)| own == name)?.1),
                },
                _ => return None,
            }
            self.regex.push_str("))");
        }
        Some(())
    }
}
