# `build` fills in the values, lays out the files and appends the scripts.
%global __os_install_post %{nil}
%global _build_id_links none
# Formats that every rpm since RHEL 8's reads.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost

Name: probed
Version: @VERSION@
Release: @RELEASE@
Summary: Watchdog for model servers
License: Not stated; for what is bundled, see /usr/share/doc/probed/copyright
# The bundled libraries are private: they must neither satisfy another package nor be asked for.
AutoReqProv: no
Requires: glibc >= @GLIBC@, ca-certificates
Recommends: systemd, dbus, polkit, tzdata

%description
probed asks a model server to say hello, and restarts it when it hangs or
emits garbage. It brings its own Python, and starts nothing until
`sudo probed init` and `sudo probed install`.

%install
cp -al "%{tree}/." "%{buildroot}"

%files
%defattr(-,root,root,-)
/usr/bin/probed
/usr/lib/probed
/usr/share/bash-completion
/usr/share/doc/probed
/usr/share/fish
/usr/share/man/man1/*
/usr/share/zsh
