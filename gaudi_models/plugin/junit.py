"""pytest's own --junitxml file, which on its own reads as green after a run that was cut short."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest
from _pytest.junitxml import xml_key  # pytest has no public way to its writer

from gaudi_models.base.files import write_atomically
from gaudi_models.errors import GaudiModelsError
from gaudi_models.report.folder import junit_path, mark_junit_unfinished
from gaudi_models.report.junit import closed_xml
from gaudi_models.suite.results import Result, Run


class PytestJunit:
    def __init__(self, config: pytest.Config) -> None:
        named = getattr(config.option, "xmlpath", None)
        self._config, self._draft = config, b""
        self._path = junit_path(named) if named else None
        self.troubles: list[str] = []

    def mark_unfinished(self, why: str = "") -> None:
        if self._path:
            try:
                mark_junit_unfinished(self._path, why)
            except GaudiModelsError as error:
                self._path, self.troubles = None, [str(error)]

    @contextlib.contextmanager
    def held_back(self, scratch: Path) -> Iterator[None]:
        """While pytest writes its file. That goes to `scratch`, so that nobody sees it before it is complete."""
        if not (writer := self._config.stash.get(xml_key, None)):
            yield
            return
        named, writer.logfile = writer.logfile, str(scratch / "junit.xml")
        try:
            yield
            self._draft = Path(writer.logfile).read_bytes()
        finally:
            writer.logfile = named

    def write(self, run: Run, kept: Sequence[Result]) -> None:
        """`kept` are the results that the run took over, which pytest never saw."""
        if self._path and self._draft:
            write_atomically(self._path, closed_xml(ElementTree.fromstring(self._draft), run, kept))
