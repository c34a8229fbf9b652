//! A Parquet value as the text that pandas would write for it in CSV.

use std::fmt::{Debug, Display};
use std::io::Write;

use chrono::DateTime;
use num_bigint::BigInt;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type};
use parquet::data_type::Int96;
use parquet::schema::types::ColumnDescriptor;

const NANOSECONDS: i128 = 1_000_000_000;
const JULIAN_DAY_OF_1970: i128 = 2_440_588;
/// Writing out a longer one would take quadratic time.
const MAX_DECIMAL_BYTES: usize = 512;

/// What an integer or a string of bytes stands for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ValueType {
    Plain,
    Unsigned,
    Days,
    Time {
        per_second: i128,
        is_utc: bool,
    },
    TimeOfDay {
        per_second: i128,
    },
    Float16,
    Decimal {
        scale: usize,
    },
    /// It may have more than 16 bytes.
    WideDecimal {
        scale: usize,
    },
    Uuid,
    /// INT96, in all its range.
    JulianTime,
}

impl ValueType {
    /// Models of version 1 have hashed the bytes of UUIDs and wide decimals, and INT96 as it wraps.
    pub(super) fn of(column: &ColumnDescriptor, is_version_1: bool) -> ValueType {
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1000,
            TimeUnit::MICROS => 1_000_000,
            TimeUnit::NANOS => NANOSECONDS,
        };
        let utc = |per_second| ValueType::Time { per_second, is_utc: true };
        match (column.converted_type(), column.logical_type_ref()) {
            (ConvertedType::UINT_32 | ConvertedType::UINT_64, _) => ValueType::Unsigned,
            (ConvertedType::DATE, _) => ValueType::Days,
            (ConvertedType::DECIMAL, _) => {
                let scale = column.type_scale().clamp(0, 76) as usize;
                if is_version_1 {
                    ValueType::Decimal { scale }
                } else {
                    ValueType::WideDecimal { scale }
                }
            }
            (_, Some(LogicalType::Uuid)) if !is_version_1 => ValueType::Uuid,
            _ if column.physical_type() == Type::INT96 && !is_version_1 => ValueType::JulianTime,
            (_, Some(LogicalType::Timestamp(time))) => ValueType::Time {
                per_second: per_second(&time.unit),
                is_utc: time.is_adjusted_to_u_t_c,
            },
            (_, Some(LogicalType::Time(time))) => {
                ValueType::TimeOfDay { per_second: per_second(&time.unit) }
            }
            (_, Some(LogicalType::Float16)) => ValueType::Float16,
            (ConvertedType::TIMESTAMP_MILLIS, _) => utc(1000),
            (ConvertedType::TIMESTAMP_MICROS, _) => utc(1_000_000),
            _ => ValueType::Plain,
        }
    }

    pub(super) fn write_integer(self, value: i128, unsigned: u64, out: &mut Vec<u8>) {
        let time = |nanoseconds: i128| {
            let seconds = nanoseconds.div_euclid(NANOSECONDS).try_into().ok()?;
            DateTime::from_timestamp(seconds, nanoseconds.rem_euclid(NANOSECONDS) as u32)
        };
        match self {
            ValueType::Plain => out.extend(itoa::Buffer::new().format(value as i64).as_bytes()),
            ValueType::Unsigned => out.extend(itoa::Buffer::new().format(unsigned).as_bytes()),
            ValueType::Days if let Some(time) = time(value * 86_400 * NANOSECONDS) => {
                write_text(time.date_naive(), out)
            }
            ValueType::Time { per_second, is_utc }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                let zone = if is_utc { "+00:00" } else { "" };
                write_text(format_args!("{}{zone}", time.naive_utc()), out)
            }
            ValueType::TimeOfDay { per_second }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                write_text(time.time(), out)
            }
            ValueType::Decimal { scale } | ValueType::WideDecimal { scale } => {
                write_decimal(value < 0, value.unsigned_abs(), scale, out)
            }
            _ => write_text(value, out),
        }
    }

    pub(super) fn write_bytes(self, bytes: &[u8], out: &mut Vec<u8>) {
        match (self, bytes) {
            (ValueType::Decimal { .. } | ValueType::WideDecimal { .. }, [first, rest @ ..])
                if rest.len() < 16 =>
            {
                let append = |value, &byte| value << 8 | i128::from(byte);
                self.write_integer(rest.iter().fold(i128::from(*first as i8), append), 0, out);
            }
            (ValueType::WideDecimal { scale }, [first, ..]) if bytes.len() <= MAX_DECIMAL_BYTES => {
                let value = BigInt::from_signed_bytes_be(bytes);
                write_decimal(*first >= 0x80, value.magnitude(), scale, out);
            }
            (ValueType::Uuid, _) if let Ok(bytes) = bytes.try_into() => {
                let hex = format!("{:032x}", u128::from_be_bytes(bytes));
                let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
                out.extend(groups.join("-").bytes());
            }
            (ValueType::Float16, &[low, high]) => {
                write_float(half::f16::from_le_bytes([low, high]), out)
            }
            _ => out.extend(bytes),
        }
    }
}

pub(super) fn write_text(value: impl Display, out: &mut Vec<u8>) {
    let _ = write!(out, "{value}");
}

fn write_decimal(is_negative: bool, magnitude: impl Display, scale: usize, out: &mut Vec<u8>) {
    let digits = format!("{magnitude:0width$}", width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let sign = if is_negative { "-" } else { "" };
    let point = if scale > 0 { "." } else { "" };
    write_text(format_args!("{sign}{whole}{point}{fraction}"), out);
}

pub(super) fn write_int96(value: &Int96, value_type: ValueType, out: &mut Vec<u8>) {
    let nanoseconds = match (value_type, value.data()) {
        (ValueType::JulianTime, &[low, high, day]) => {
            let within_day = (u64::from(high) << 32 | u64::from(low)) as i64;
            (i128::from(day as i32) - JULIAN_DAY_OF_1970) * 86_400 * NANOSECONDS
                + i128::from(within_day)
        }
        _ => value.to_nanos().into(),
    };
    ValueType::Time { per_second: NANOSECONDS, is_utc: false }.write_integer(nanoseconds, 0, out);
}

pub(super) fn write_float(value: impl Debug, out: &mut Vec<u8>) {
    let text = format!("{value:?}");
    let split = text.split_once('e');
    match split.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => write_text(format_args!("{digits}e{exponent:+03}"), out),
        None if text != "NaN" => out.extend(text.bytes()),
        None => {}
    }
}
