"""An object store in memory. It has no rename and no folders, and can fail at random."""

import io
import itertools
import random
import uuid

import fsspec

BUCKETS = {}


class Bucket:
    def __init__(self):
        self.name = uuid.uuid4().hex
        self.url, self.files, self.versions = f"flaky://{self.name}", {}, {}
        self.failure_rate, self.dice, self.clock = 0.0, random.Random(0), itertools.count()
        self.sent = self.fetched = 0  # bytes
        self.copied = 0  # files
        self.before_write = lambda path: None
        BUCKETS[self.name] = self

    def fails(self):
        return self.dice.random() < self.failure_rate

    def maybe_fail(self):
        if self.fails():
            raise OSError("The connection was reset.")

    def put(self, path, content):
        """A write that fails may have left nothing, a part or all of its bytes."""
        self.before_write(path)
        self.maybe_fail()
        is_cut = self.fails()
        self.files[path] = content[: self.dice.randrange(len(content) + 1)] if is_cut else content
        self.versions[path] = next(self.clock)
        if is_cut:
            raise OSError("The connection was reset.")
        self.maybe_fail()

    def names(self):
        return {path.partition("/")[2] for path in self.files}


class Upload(io.BytesIO):
    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def close(self):
        if not self.closed:
            content = self.getvalue()
            super().close()
            self.finish(content)

    def commit(self):
        pass

    discard = commit


class FlakyFileSystem(fsspec.AbstractFileSystem):
    protocol = "flaky"

    @staticmethod
    def bucket(path):
        if (name := path.partition("/")[0]) not in BUCKETS:
            raise FileNotFoundError(f"There is no bucket {name}.")
        BUCKETS[name].maybe_fail()
        return BUCKETS[name]

    def info(self, path, **_):
        bucket = self.bucket(path := self._strip_protocol(path))
        if path in bucket.files:
            size, version = len(bucket.files[path]), bucket.versions[path]
            return {"name": path, "type": "file", "size": size, "ETag": version}
        if path == bucket.name or any(name.startswith(f"{path}/") for name in list(bucket.files)):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        if (own := self.info(path))["type"] == "file":
            return [own if detail else own["name"]]
        prefix, bucket = own["name"] + "/", BUCKETS[own["name"].partition("/")[0]]
        inside = (
            name.removeprefix(prefix) for name in list(bucket.files) if name.startswith(prefix)
        )
        names = sorted({prefix + name.partition("/")[0] for name in inside})
        return [self.listed(bucket, name) for name in names] if detail else names

    @staticmethod
    def listed(bucket, path):
        if (content := bucket.files.get(path)) is None:
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": len(content), "ETag": bucket.versions[path]}

    def _open(self, path, mode="rb", **_):
        bucket = self.bucket(path)
        if "w" in mode:

            def finish(content):
                bucket.sent += len(content)
                bucket.put(path, content)

            return Upload(finish)
        if path not in bucket.files:
            raise FileNotFoundError(path)
        bucket.fetched += len(bucket.files[path])
        return io.BytesIO(bucket.files[path])

    def cp_file(self, source, target, **_):
        bucket = self.bucket(source)
        if source not in bucket.files:
            raise FileNotFoundError(source)
        bucket.copied += 1
        bucket.put(target, bucket.files[source])

    def _rm(self, path):
        if self.bucket(path).files.pop(path, None) is None:
            raise FileNotFoundError(path)

    def mv(self, *_, **__):
        raise NotImplementedError("This store cannot rename.")


fsspec.register_implementation("flaky", FlakyFileSystem)
