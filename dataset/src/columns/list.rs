//! Finds the members of a list: `a|b`, or in brackets as JSON, Python, numpy and databases write it.

use std::borrow::Cow;

use super::number::parse_number;
use super::spelling::{Misfit, is_null, true_or_false};

type Member<'a> = Cow<'a, [u8]>;

pub(super) fn is_list(text: &[u8]) -> bool {
    // `{…}` may be a GUID, which shows nothing.
    let is_telling = !text.starts_with(b"{") || text.len() == 2 || text.contains(&b',');
    text.contains(&b'|') || is_telling && bracketed(text).is_some()
}

/// Whether a member would be misread between `|` signs.
pub(crate) fn needs_quotes(member: &[u8]) -> bool {
    member.contains(&b'|')
        || matches!(member, [b'[' | b'(' | b'{', ..])
        || !member.is_empty() && is_null(member)
}

/// A null is a member with no bytes. So is an empty list, because no bag may be empty.
pub(super) fn for_each_member(text: &[u8], mut take: impl FnMut(&[u8])) -> Result<(), Misfit> {
    let Some(members) = bracketed(text) else {
        for member in text.split(|&byte| byte == b'|') {
            take(unless_null(member.trim_ascii()));
        }
        return Ok(());
    };
    if members.iter().any(|member| matches!(member, Cow::Borrowed(b"..."))) {
        return Err(Misfit::ShortenedList);
    }
    if members.is_empty() {
        take(b"");
    }
    for member in &members {
        take(member.trim_ascii());
    }
    Ok(())
}

fn unless_null(bare: &[u8]) -> &[u8] {
    if is_null(bare) { b"" } else { bare }
}

fn bracketed(text: &[u8]) -> Option<Vec<Member<'_>>> {
    let inner = match text {
        [b'[', inner @ .., b']'] | [b'{', inner @ .., b'}'] => inner,
        // `(none)` is no tuple.
        [b'(', inner @ .., b')'] if inner.is_empty() || inner.contains(&b',') => inner,
        b"set()" => b"",
        _ => return None,
    };
    // DuckDB's `[New York]` has one member, and numpy's `[1 2]` has two.
    let is_numpy = |members: &Vec<Member>| {
        members.iter().all(|member| match member {
            Cow::Borrowed(b"" | b"...") | Cow::Owned(_) => true,
            Cow::Borrowed(bare) => parse_number(bare).is_some() || true_or_false(bare).is_some(),
        })
    };
    let by_spaces = members(inner, |byte| byte.is_ascii_whitespace()).filter(is_numpy);
    by_spaces.or_else(|| members(inner, |&byte| byte == b','))
}

/// Those that were quoted are owned, and the bare ones borrowed.
fn members(mut rest: &[u8], is_separator: fn(&u8) -> bool) -> Option<Vec<Member<'_>>> {
    let mut members = Vec::new();
    loop {
        rest = rest.trim_ascii();
        if rest.is_empty() {
            return Some(members);
        }
        // A Python list of numpy's scalars is like `[np.int64(7)]`.
        let call = rest.strip_prefix(b"np.").and_then(|name| memchr::memchr(b'(', name));
        if let Some(name_length) = call {
            rest = &rest["np.(".len() + name_length..];
        }
        if let [quote @ (b'"' | b'\''), quoted @ ..] = rest {
            let member;
            (member, rest) = unquote(quoted, *quote)?;
            members.push(member.into());
        } else {
            let ends = |byte: &u8| is_separator(byte) || call.is_some() && *byte == b')';
            let bare;
            (bare, rest) = rest.split_at(rest.iter().position(ends).unwrap_or(rest.len()));
            members.push(unless_null(bare.trim_ascii()).into());
        }
        if call.is_some() {
            rest = rest.strip_prefix(b")")?;
        }
        if let Some(end) = rest.iter().position(|byte| is_separator(byte) || *byte != b' ') {
            rest = is_separator(&rest[end]).then(|| &rest[end + 1..])?;
        }
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(mut rest: &[u8], quote: u8) -> Option<(Vec<u8>, &[u8])> {
    let mut text = Vec::new();
    loop {
        let stop = memchr::memchr2(quote, b'\\', rest)?;
        text.extend(&rest[..stop]);
        if rest[stop] == quote {
            return Some((text, &rest[stop + 1..]));
        }
        let escape = *rest.get(stop + 1)?;
        rest = &rest[stop + 2..];
        let code = match escape {
            b'n' => 0x0a,
            b'r' => 0x0d,
            b't' => 0x09,
            b'b' => 0x08,
            b'f' => 0x0c,
            b'x' => hex(&mut rest, 2)?,
            b'U' => hex(&mut rest, 8)?,
            b'u' => utf16(&mut rest)?,
            0x80.. => return None,
            itself => itself.into(),
        };
        text.extend(char::from_u32(code)?.encode_utf8(&mut [0; 4]).bytes());
    }
}

fn hex(rest: &mut &[u8], digits: usize) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(rest.split_off(..digits)?).ok()?, 16).ok()
}

/// JSON writes a character beyond U+FFFF as two escapes.
fn utf16(rest: &mut &[u8]) -> Option<u32> {
    let mut units = vec![hex(rest, 4)? as u16];
    if (0xd800..0xdc00).contains(&units[0]) {
        *rest = rest.strip_prefix(b"\\u")?;
        units.push(hex(rest, 4)? as u16);
    }
    char::decode_utf16(units).next()?.ok().map(u32::from)
}
