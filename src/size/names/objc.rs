//! The class in the name of an Objective-C method, of a block inside one, or of a class's metadata.

use super::{Lineage, swift};

/// What Swift puts before a class's name to label its Objective-C metadata.
const SWIFT_METADATA: [&str; 7] = [
    "__DATA_",
    "__METACLASS_DATA_",
    "__IVARS_",
    "__PROPERTIES_",
    "__PROTOCOLS_",
    "__INSTANCE_METHODS_",
    "__CLASS_METHODS_",
];
/// What clang puts before a class's name, after `__OBJC_`.
const CLASS_LISTS: [&str; 5] =
    ["$_INSTANCE_METHODS_", "$_CLASS_METHODS_", "$_INSTANCE_VARIABLES_", "$_PROP_LIST_", "$_CLASS_PROP_LIST_"];

pub fn lineage(symbol: &str) -> Option<Lineage> {
    let (class, category) = of_method(symbol).or_else(|| Some((of_metadata(symbol)?, None)))?;
    swift::of_class(class).or_else(|| Some(Lineage::inside(&Vec::from_iter([class].into_iter().chain(category)), None)))
}

/// The class and the category of `-[Class(Category) selector]`. In a block's name, a number comes first.
fn of_method(symbol: &str) -> Option<(&str, Option<&str>)> {
    let method = symbol.trim_start_matches(|c: char| c == '_' || c.is_ascii_digit());
    let (receiver, _) = method.strip_prefix(['-', '+'])?.strip_prefix('[')?.split_once(' ')?;
    Some(match receiver.split_once('(') {
        Some((class, category)) => (class, category.strip_suffix(')')),
        None => (receiver, None),
    })
}

fn of_metadata(symbol: &str) -> Option<&str> {
    if let Some(class) = SWIFT_METADATA.iter().find_map(|prefix| symbol.strip_prefix(prefix)) {
        return Some(class);
    }
    let rest = symbol.trim_start_matches('_').strip_prefix("OBJC_")?;
    if let Some(class) = CLASS_LISTS.iter().find_map(|prefix| rest.strip_prefix(prefix)) {
        return class.split('(').next();
    }
    let (kind, class) = rest.split_once("_$_")?;
    let is_of_class = ["CLASS", "METACLASS", "CLASS_RO", "METACLASS_RO", "CLASS_PROTOCOLS", "IVAR", "EHTYPE"];
    class.split('.').next().filter(|_| is_of_class.contains(&kind))
}
