use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use futures_util::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};

use super::credentials::{self, Settings};
use super::{block_on, check_tls, failure, fill, root_cause, web_address};
use crate::variables::Variables;
use crate::{Error, FileInfo, Result, Source, check_name, lock};

/// Files under a prefix in S3, Google Cloud Storage or Azure Blob Storage.
pub struct Cloud {
    place: String,
    objects: Box<dyn ObjectStore>,
    prefix: String,
    files: Mutex<HashMap<String, FileInfo>>,
}

fn info_of(meta: ObjectMeta) -> FileInfo {
    FileInfo { version: meta.e_tag, ..FileInfo::new(meta.size) }
}

/// object_store panics on a name that cannot be part of a URL.
fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-$".contains(c))
}

/// The endpoint or account that the settings name, if any: one name can be another bucket in another of those.
fn server(settings: &Settings) -> std::result::Result<Option<String>, String> {
    let names = ["aws_region", "aws_default_region", "azure_storage_account_name"];
    if let Some(name) = names.iter().find(|name| settings.get(**name).is_some_and(|value| !is_plain(value))) {
        return Err(format!("{} is more than a name; correct it", name.to_uppercase()));
    }
    // It also panics on a key that cannot be part of a header.
    let mut keys = settings.iter().filter(|(name, _)| name.ends_with("_key_id") || name.ends_with("_token"));
    if let Some((name, _)) = keys.find(|(_, value)| !value.chars().all(|c| matches!(c, ' '..='~'))) {
        return Err(format!("{} has a character that no key has; copy it again", name.to_uppercase()));
    }
    let endpoints =
        ["aws_endpoint_url_s3", "aws_endpoint_url", "aws_endpoint", "google_base_url", "azure_storage_endpoint"];
    let Some(endpoint) = endpoints.iter().find_map(|name| settings.get(*name)) else {
        return Ok(settings.get("azure_storage_account_name").cloned());
    };
    let url = web_address(endpoint).ok_or("its endpoint must start with https:// or http://")?;
    Ok(Some(url.origin().ascii_serialization()))
}

impl Cloud {
    pub fn open(address: &str, variables: &Variables) -> Result<Self> {
        let (scheme, rest) = address.split_once("://").expect("the registry has read the scheme");
        let scheme = scheme.to_lowercase();
        let rest = rest.trim_end_matches('/');
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if !is_plain(bucket) || rest.contains('?') {
            let remedy = format!("write {scheme}://bucket/prefix, and give any keys in variables");
            return Err(Error::bad_address(format!("the {scheme} address"), remedy));
        }
        let mut place = format!("{scheme}://{rest}");
        check_tls(&place)?;
        let settings = match &scheme[..] {
            "s3" => credentials::s3(variables).map_err(|reason| Error::bad_address(&place, reason))?,
            "gs" => credentials::gcs(variables),
            _ => credentials::azure(variables),
        };
        if let Some(server) = server(&settings).map_err(|reason| Error::bad_address(&place, reason))? {
            place += &format!(" at {server}");
        }

        // The usual timeout covers a whole body, and the usual retries would keep a mirror waiting for minutes.
        let timeout = variables.timeout()?;
        let options = ClientOptions::new().with_timeout_disabled().with_read_timeout(timeout).with_allow_http(true);
        let options = options.with_connect_timeout(timeout);
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        macro_rules! build {
            ($builder:expr, $with_bucket:ident) => {{
                let known = settings.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value)));
                let builder = $builder.with_client_options(options).with_retry(retry);
                let builder = known.fold(builder, |builder, (key, value)| builder.with_config(key, value));
                // Last, or a variable could name another.
                builder.$with_bucket(bucket).build().map(|objects| Box::new(objects) as Box<dyn ObjectStore>)
            }};
        }
        let objects = match &scheme[..] {
            "s3" => build!(AmazonS3Builder::new(), with_bucket_name),
            "gs" => build!(GoogleCloudStorageBuilder::new(), with_bucket_name),
            _ => build!(MicrosoftAzureBuilder::new(), with_container_name),
        };
        // The outer messages quote variables, which may hold keys.
        let fault = |cause| format!("{}; check its variables, and any files that they name", root_cause(&cause));
        let objects = objects.map_err(|cause| Error::bad_address(&place, fault(cause)))?;
        Ok(Self { place, objects, prefix: prefix.into(), files: Mutex::default() })
    }

    fn path(&self, file: &str) -> Result<Path> {
        Path::parse(format!("{}/{file}", self.prefix)).map_err(|_| Error::BadName { file: file.into() })
    }

    /// A refusal's body is not shown: it may repeat the request's credentials.
    fn explain(&self, file: &str, error: object_store::Error) -> Error {
        match error {
            object_store::Error::NotFound { .. } => Error::not_found(file, self),
            object_store::Error::PermissionDenied { .. } | object_store::Error::Unauthenticated { .. } => {
                let remedy =
                    "check the keys and the region, or set MOONWELL_INSTANCE_CREDENTIALS=1 to use this machine's role";
                Error::refused(self, format!("it denies access to {file}; {remedy}"))
            }
            error => self.explain_status(root_cause(&error).split(['<', '{']).next().unwrap_or_default().trim()),
        }
    }

    /// object_store gives the rest as text alone.
    fn explain_status(&self, reason: &str) -> Error {
        let status = reason.split_once("status code: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
        let remedy = match status {
            _ if reason.contains("redirect without LOCATION") => "set AWS_REGION to the bucket's",
            Some(300..400) => "set AWS_REGION to the bucket's, and check any endpoint",
            Some(408 | 429) => return Error::unavailable(self, reason),
            Some(400..500) => "its keys may have expired; renew them, and check the region",
            _ => return failure(&self.place, reason.into()),
        };
        Error::refused(self, format!("{}; {remedy}", reason.trim_end_matches(':')))
    }

    /// Without leave to list, S3 denies access to a file that is absent.
    fn is_absent(&self, error: &object_store::Error) -> bool {
        let known = lock(&self.files).keys().next().and_then(|file| self.path(file).ok());
        matches!(error, object_store::Error::PermissionDenied { .. })
            && known.is_some_and(|path| block_on(self.objects.head(&path)).is_ok())
    }
}

impl fmt::Display for Cloud {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.place.fmt(f)
    }
}

impl Source for Cloud {
    fn describe(&self, file: &str) -> Result<FileInfo> {
        check_name(file)?;
        if let Some(info) = lock(&self.files).get(file) {
            return Ok(info.clone());
        }
        let meta = match block_on(self.objects.head(&self.path(file)?)) {
            Err(error) if self.is_absent(&error) => return Err(Error::not_found(file, self)),
            meta => meta.map_err(|error| self.explain(file, error))?,
        };
        Ok(lock(&self.files).entry(file.into()).or_insert(info_of(meta)).clone())
    }

    fn read(&self, file: &str, offset: u64, into: &mut [u8]) -> Result<()> {
        let info = self.describe(file)?;
        let path = self.path(file)?;
        let end = info.range(file, offset, into.len())?.end;
        fill(&self.place, into, |done| {
            let options = GetOptions { range: Some((offset + done..end).into()), ..GetOptions::default() };
            let answer = block_on(self.objects.get_opts(&path, options)).map_err(|error| self.explain(file, error))?;
            if info_of(answer.meta.clone()) != info {
                return Err(Error::changed(self, file));
            }
            Ok(answer.into_stream().map_err(|error| self.explain(file, error)))
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        let prefix = Path::parse(&self.prefix).map_err(|cause| Error::bad_address(self, cause))?;
        // Leave to read does not always come with leave to list.
        let is_refusal = |cause: &str| [400, 401, 403, 404].iter().any(|code| cause.contains(&format!("code: {code}")));
        match block_on(self.objects.list_with_delimiter(Some(&prefix))) {
            Ok(found) => Ok(found.objects.iter().filter_map(|meta| Some(meta.location.filename()?.into())).collect()),
            Err(error) if is_refusal(&root_cause(&error)) => Ok(Vec::new()),
            Err(error) => Err(self.explain("its list of files", error)),
        }
    }
}
