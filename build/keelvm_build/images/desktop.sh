# Sets up the image `desktop`, whose root is $1.
set -e
cd "$1"
mkdir -p etc/chromium/policies/managed etc/xdg/xfce4/xfconf/xfce-perchannel-xml etc/gtk-3.0

# With these and the flags below, Chromium asks no question and dials nothing by itself.
cat > etc/chromium/policies/managed/desktop.json <<'END'
{
  "AlternateErrorPagesEnabled": false,
  "AutofillAddressEnabled": false,
  "AutofillCreditCardEnabled": false,
  "BackgroundModeEnabled": false,
  "BrowserNetworkTimeQueriesEnabled": false,
  "BrowserSignin": 0,
  "CommandLineFlagSecurityWarningsEnabled": false,
  "ComponentUpdatesEnabled": false,
  "DefaultBrowserSettingEnabled": false,
  "DefaultSearchProviderEnabled": false,
  "DnsOverHttpsMode": "off",
  "DomainReliabilityAllowed": false,
  "MetricsReportingEnabled": false,
  "NetworkPredictionOptions": 2,
  "NewTabPageLocation": "about:blank",
  "PasswordLeakDetectionEnabled": false,
  "PasswordManagerEnabled": false,
  "PromotionsEnabled": false,
  "QuicAllowed": false,
  "SafeBrowsingProtectionLevel": 0,
  "SearchSuggestEnabled": false,
  "SpellcheckEnabled": false,
  "SyncDisabled": true,
  "TranslateEnabled": false
}
END
# In place of Debian's flags, which turn on the GPU and the download of extensions.
rm -f etc/chromium.d/* etc/chromium/master_preferences usr/share/chromium/initial_bookmarks.html
# On a busy host, a process of Chromium's would give up on its parent after 15 s, and lose a page.
cat > etc/chromium.d/desktop <<'END'
nowhere=http://127.0.0.1:1/
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --remote-debugging-port=9222 --start-maximized
    --no-first-run --hide-crash-restore-bubble --password-store=basic
    --disable-gpu --disable-smooth-scrolling --disable-hang-monitor --ipc-connection-timeout=600
    --disable-background-networking --disable-breakpad --disable-component-update --no-pings
    --disable-features=AutofillServerCommunication,MediaRouter,OptimizationHints
    --gaia-url=$nowhere --gcm-checkin-url=$nowhere --component-updater=url-source=$nowhere"
END

cd etc/xdg/xfce4
echo WebBrowser=chromium > helpers.rc
echo TerminalEmulator=xfce4-terminal >> helpers.rc
echo FileManager=thunar >> helpers.rc
cat > panel/default.xml <<'END'
<channel name="xfce4-panel" version="1.0">
  <property name="configver" type="int" value="2"/>
  <property name="panels" type="array">
    <value type="int" value="1"/>
    <property name="panel-1" type="empty">
      <property name="position" type="string" value="p=6;x=0;y=0"/>
      <property name="position-locked" type="bool" value="true"/>
      <property name="length" type="uint" value="100"/>
      <property name="size" type="uint" value="28"/>
      <property name="plugin-ids" type="array">
        <value type="int" value="1"/><value type="int" value="2"/>
        <value type="int" value="3"/><value type="int" value="4"/>
      </property>
    </property>
  </property>
  <property name="plugins" type="empty">
    <property name="plugin-1" type="string" value="applicationsmenu"/>
    <property name="plugin-2" type="string" value="launcher">
      <property name="items" type="array"><value type="string" value="chromium.desktop"/></property>
    </property>
    <property name="plugin-3" type="string" value="launcher">
      <property name="items" type="array"><value type="string" value="xfce4-terminal.desktop"/></property>
    </property>
    <property name="plugin-4" type="string" value="tasklist"/>
  </property>
</channel>
END
# Nothing moves by itself, so a screen that has been drawn stays still.
cd xfconf/xfce-perchannel-xml
cat > xfwm4.xml <<'END'
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty">
    <property name="use_compositing" type="bool" value="false"/>
    <property name="workspace_count" type="int" value="1"/>
  </property>
</channel>
END
cat > xsettings.xml <<'END'
<channel name="xsettings" version="1.0">
  <property name="Net" type="empty">
    <property name="ThemeName" type="string" value="Adwaita"/>
    <property name="IconThemeName" type="string" value="Adwaita"/>
    <property name="CursorBlink" type="bool" value="false"/>
  </property>
</channel>
END
printf '[Settings]\ngtk-enable-animations=false\n' > "$1/etc/gtk-3.0/settings.ini"

# Where the e2b-desktop SDK looks for it.
ln -s /usr/share/novnc "$1/opt/noVNC"
