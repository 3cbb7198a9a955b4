//! What a link is for: the architecture, the platform and its oldest version.

use std::fmt;

use goblin::mach::constants::cputype::{
    CPU_SUBTYPE_ARM64_ALL, CPU_SUBTYPE_ARM64_E, CPU_SUBTYPE_MASK, CPU_SUBTYPE_X86_64_ALL, CPU_TYPE_ARM64,
    CPU_TYPE_X86_64, get_arch_name_from_types,
};
use goblin::mach::load_command::{
    LC_BUILD_VERSION, LC_VERSION_MIN_IPHONEOS, LC_VERSION_MIN_MACOSX, LC_VERSION_MIN_TVOS, LC_VERSION_MIN_WATCHOS,
};
use scroll::{LE, Pread};

use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::resolve::Arch;

/// The `cputype` and `cpusubtype` of a Mach-O header.
pub struct Cpu {
    pub kind: u32,
    pub subtype: u32,
}

impl Arch {
    pub(super) fn of(cpu_type: u32, cpu_subtype: u32) -> Result<Self> {
        match (cpu_type, cpu_subtype & !CPU_SUBTYPE_MASK) {
            (CPU_TYPE_ARM64, subtype) if subtype != CPU_SUBTYPE_ARM64_E => Ok(Self::Arm64),
            (CPU_TYPE_X86_64, _) => Ok(Self::X86_64),
            (_, subtype) => {
                let name = get_arch_name_from_types(cpu_type, subtype).unwrap_or("this architecture");
                bail!(Refused, "{name} is out of scope: Mach-O inputs must be arm64 or x86_64")
            }
        }
    }

    /// The CPU type and subtype for the Mach-O header.
    pub(super) fn cpu(self) -> Cpu {
        match self {
            Self::Arm64 => Cpu { kind: CPU_TYPE_ARM64, subtype: CPU_SUBTYPE_ARM64_ALL },
            Self::X86_64 => Cpu { kind: CPU_TYPE_X86_64, subtype: CPU_SUBTYPE_X86_64_ALL },
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Arm64 => "arm64",
            Self::X86_64 => "x86_64",
        }
    }

    pub(super) fn page_size(self) -> u64 {
        match self {
            Self::Arm64 => 0x4000,
            Self::X86_64 => 0x1000,
        }
    }
}

/// `X.Y.Z`, packed in 16, 8 and 8 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    pub const fn major(number: u32) -> Self {
        Self(number << 16)
    }

    /// Parses `X.Y.Z`. A part that is too large for its bits is clamped, as in Apple's tools.
    pub fn parse(text: &str) -> Option<Self> {
        let mut packed = 0;
        for (part, (shift, max)) in text.split('.').zip([(16, 0xffff), (8, 0xff), (0, 0xff)]) {
            packed |= part.parse::<u32>().ok()?.min(max) << shift;
        }
        Some(Self(packed))
    }
}

/// A `PLATFORM_*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform(pub u32);

impl Platform {
    pub const MACOS: Self = Self(1);
    /// The platforms' names as `.tbd` files spell them, starting from number 1.
    const NAMES: [&str; 12] = [
        "macos",
        "ios",
        "tvos",
        "watchos",
        "bridgeos",
        "maccatalyst",
        "ios-simulator",
        "tvos-simulator",
        "watchos-simulator",
        "driverkit",
        "xros",
        "xros-simulator",
    ];
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.get((self.0 as usize).wrapping_sub(1)) {
            Some(name) => f.write_str(name),
            None => write!(f, "platform {}", self.0),
        }
    }
}

/// The system that a file was built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deployment {
    pub platform: Platform,
    pub min_os: Version,
    pub sdk: Version,
}

impl Deployment {
    /// The system assumed for objects that name none: the first macOS to run on both architectures.
    pub const DEFAULT: Self = Self { platform: Platform::MACOS, min_os: Version::major(11), sdk: Version::major(11) };

    /// Every system that a file names. A dylib may serve both macOS and Catalyst.
    pub fn all_in(image: &Image<'_>) -> Result<Vec<Self>> {
        let is_simulated = image.header.cputype == CPU_TYPE_X86_64;
        let mut found = Vec::new();
        for command in &image.commands {
            let word = |at| command.bytes.pread_with::<u32>(at, LE).context(|| "the platform's load command");
            let (platform, versions) = match command.kind {
                LC_BUILD_VERSION => (word(8)?, 12),
                LC_VERSION_MIN_MACOSX => (1, 8),
                LC_VERSION_MIN_IPHONEOS => (if is_simulated { 7 } else { 2 }, 8),
                LC_VERSION_MIN_TVOS => (if is_simulated { 8 } else { 3 }, 8),
                LC_VERSION_MIN_WATCHOS => (if is_simulated { 9 } else { 4 }, 8),
                _ => continue,
            };
            let (min_os, sdk) = (Version(word(versions)?), Version(word(versions + 4)?));
            found.push(Self { platform: Platform(platform), min_os, sdk: sdk.max(min_os) });
        }
        Ok(found)
    }

    /// Whether the oldest supported system is at least as new as the one released in the same year as macOS
    /// `major`.
    pub fn is_as_new_as_macos(&self, major: u32) -> bool {
        let own_major = match self.platform.0 {
            1 => major,
            4 | 9 => major - 4,
            10 => major + 9,
            11 | 12 => 0,
            _ => major + 3,
        };
        self.min_os >= Version::major(own_major)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub arch: Arch,
    pub deployment: Deployment,
}

impl Target {
    /// Checks that an object or dylib may take part in the link.
    pub fn admit(&self, image: &Image<'_>) -> Result<()> {
        let arch = Arch::of(image.header.cputype, image.header.cpusubtype)?;
        if arch != self.arch {
            bail!(Mismatch, "built for {}, but the link is for {}", arch.name(), self.arch.name());
        }
        let (systems, wanted) = (Deployment::all_in(image)?, self.deployment.platform);
        match systems.first() {
            Some(first) if systems.iter().all(|system| system.platform != wanted) => {
                bail!(Mismatch, "built for {}, but the link is for {wanted}", first.platform)
            }
            _ => Ok(()),
        }
    }
}
