//! Reads a TSIG key as BIND's and Knot's tools write it. No error quotes the file.
//!
//! ```text
//! key "node" {                    key:                          hmac-sha256:node:SECRET
//!     algorithm hmac-sha256;        - id: node
//!     secret "SECRET";                algorithm: hmac-sha256
//! };                                  secret: SECRET
//! ```
//!
//! Without their punctuation, the first two are the same list of words and values.

use std::sync::Arc;

use base64ct::{Base64, Encoding};
use firstflight_record::TextError;
use hickory_proto::rr::Name;
use hickory_proto::rr::rdata::tsig::TsigAlgorithm;
use zeroize::Zeroizing;

use super::TsigKey;

/// A word, and its line.
type Word<'a> = (usize, &'a str);

const NOT_A_KEY: &str = "this is not a TSIG key as `tsig-keygen` or `keymgr -t` writes it";

pub(super) fn parse(text: &str) -> Result<TsigKey, TextError> {
    if text.trim().is_empty() {
        return Err(TextError::new("the file is empty"));
    }
    let words = words(text);
    if let [(line, only)] = words[..]
        && let [algorithm, name, secret] = only.split(':').collect::<Vec<_>>()[..]
    {
        return key((line, name), (line, algorithm), (line, secret));
    }

    let (mut name, mut algorithm, mut secret) = (None, None, None);
    let mut words = words
        .into_iter()
        .filter(|(_, word)| !matches!(*word, "-" | "---" | "key:"));
    while let Some((line, word)) = words.next() {
        let field = match word {
            "key" | "id:" => &mut name,
            "algorithm" | "algorithm:" => &mut algorithm,
            "secret" | "secret:" => &mut secret,
            _ => return Err(TextError::at(line, NOT_A_KEY)),
        };
        if field.is_some() {
            return Err(TextError::at(line, "this is a second key; keep only one"));
        }
        *field = words.next();
    }
    let missing = |what| TextError::new(format!("there is no {what} of a TSIG key"));
    key(
        name.ok_or_else(|| missing("name"))?,
        algorithm.ok_or_else(|| missing("algorithm"))?,
        secret.ok_or_else(|| missing("secret"))?,
    )
}

/// Splits `text` at white space and punctuation, and leaves out comments.
fn words(text: &str) -> Vec<Word<'_>> {
    let is_gap = |c: char| c.is_whitespace() || matches!(c, '{' | '}' | ';' | '"' | '\'');
    let (mut words, mut line, mut rest) = (Vec::new(), 1, text);
    let mut previous = "";
    while let Some(first) = rest.chars().next() {
        // Base64 may start with two slashes.
        let slashes = rest.starts_with("//") && !matches!(previous, "secret" | "secret:");
        let len = if is_gap(first) {
            first.len_utf8()
        } else if first == '#' || slashes {
            rest.find('\n').unwrap_or(rest.len())
        } else if rest.starts_with("/*") {
            rest.find("*/").map_or(rest.len(), |end| end + 2)
        } else {
            previous = rest.split(is_gap).next().unwrap_or(rest);
            words.push((line, previous));
            previous.len()
        };
        line += rest[..len].matches('\n').count();
        rest = &rest[len..];
    }
    words
}

fn key(name: Word<'_>, algorithm: Word<'_>, secret: Word<'_>) -> Result<TsigKey, TextError> {
    let mut parsed = Name::from_ascii(name.1)
        .map_err(|_| TextError::at(name.0, "the key's name is not a DNS name"))?
        .to_lowercase();
    parsed.set_fqdn(true);
    let algorithm = match &*algorithm.1.to_ascii_lowercase() {
        "hmac-sha256" => TsigAlgorithm::HmacSha256,
        "hmac-sha384" => TsigAlgorithm::HmacSha384,
        "hmac-sha512" => TsigAlgorithm::HmacSha512,
        _ => {
            let cause = "the algorithm must be hmac-sha256, hmac-sha384 or hmac-sha512";
            return Err(TextError::at(algorithm.0, cause));
        }
    };
    let bytes = Base64::decode_vec(secret.1)
        .ok()
        .filter(|bytes| !bytes.is_empty());
    let bytes = bytes.ok_or_else(|| TextError::at(secret.0, "the secret is not base64"))?;
    Ok(TsigKey {
        name: parsed,
        algorithm,
        secret: Arc::new(Zeroizing::new(bytes)),
    })
}
