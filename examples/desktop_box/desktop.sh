# Run once, as the image is built: an XFCE session on a VNC server, as a service of systemd.
cat > /etc/systemd/system/desktop.service <<'END'
[Unit]
Description=XFCE over VNC

[Service]
User=user
WorkingDirectory=~
Environment=LANG=C.UTF-8 SHELL=/bin/bash NO_AT_BRIDGE=1
ExecStart=xinit /usr/bin/dbus-run-session startxfce4 -- /usr/bin/Xtigervnc :1 \
    -geometry 1024x640 -depth 24 -localhost -rfbport 5901 -SecurityTypes None
Restart=on-failure

[Install]
WantedBy=multi-user.target
END
systemctl enable desktop.service
