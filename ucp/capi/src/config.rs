//! The library's version and its configuration.

use crate::status::{guard, status};
use crate::{abi::*, handle::ucp_config_t, text};
use libc::FILE;
use std::ffi::{c_char, c_uint};
use ucs::{ErrorKind, Settings, bail, log};

/// The version of UCX whose ABI this is. Clients choose their code paths by it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    // SAFETY: the caller passes three places to write.
    unsafe { (*major_version, *minor_version, *release_number) = (UCP_API_MAJOR, UCP_API_MINOR, 0) }
}

/// The same version, as text.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

/// Reports the highest thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    // SAFETY: the mask names the fields that exist.
    unsafe {
        set!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => UCS_THREAD_MODE_MULTI);
    }
    UCS_OK
}

/// Reads the settings from the environment. A `filename` is not read, and gets a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_read(
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut ucp_config_t,
) -> ucs_status_t {
    // SAFETY: the caller passes strings or nulls, and a place to write.
    status(|| unsafe {
        let filename = text::read(filename);
        if !filename.is_empty() {
            log!(Warn, "{filename} is not read: settings come from the environment");
        }
        let settings = Settings::from_env_with_prefix(&text::read(env_prefix))?;
        *config_p = Box::into_raw(Box::new(settings));
        Ok(())
    })
}

/// Frees settings. A context that was made from them keeps its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_release(config: *mut ucp_config_t) {
    if !config.is_null() {
        // SAFETY: it came from `ucp_config_read`, and the caller gives it up.
        drop(unsafe { Box::from_raw(config) });
    }
}

/// Changes one setting. A name that Ferrule does not have is ignored, since clients tune UCX's
/// transports this way and treat a refusal as fatal. One that begins with `FERRULE_` is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_modify(
    config: *mut ucp_config_t,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller passes live settings and two strings.
        let (config, name, value) = unsafe { (&mut *config, text::read(name), text::read(value)) };
        match config.set(&name, &value) {
            Ok(_) => {}
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            Err(error) if name.starts_with("FERRULE_") => bail!(InvalidInput, "{error}"),
            Err(error) => log!(Info, "{name}={value} is ignored: {error}"),
        }
        Ok(())
    })
}

/// Prints the settings as `NAME=value` lines, with UCX's names for those that UCX has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_config_print(
    config: *const ucp_config_t,
    stream: *mut FILE,
    title: *const c_char,
    print_flags: ucs_config_print_flags_t,
) {
    let wants = |flag| print_flags & flag != 0;
    // SAFETY: the caller passes live settings, an open stream, and a string or null.
    guard((), || unsafe {
        if wants(UCS_CONFIG_PRINT_HEADER) {
            text::print(stream, &format!("\n#\n# {}\n#\n\n", text::read(title)));
        }
        for setting in (*config).list().iter().filter(|_| wants(UCS_CONFIG_PRINT_CONFIG)) {
            if wants(UCS_CONFIG_PRINT_DOC) {
                text::print(stream, &format!("\n# {}\n", setting.meaning));
            }
            let unset = setting.source == ucp::SettingSource::Default;
            let comment = if unset && wants(UCS_CONFIG_PRINT_COMMENT_DEFAULT) { "# " } else { "" };
            let family = if setting.ucx_names.contains(&setting.name) { "UCX" } else { "FERRULE" };
            text::print(stream, &format!("{comment}{family}_{}={}\n", setting.name, setting.value));
        }
    });
}
